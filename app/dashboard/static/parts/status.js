// A project's status and progress, in words.

import * as format from "../format.js";
import { badge } from "./blocks.js";

export const ENDED = ["completed", "failed", "cancelled"];

export const isUnderWay = ({ status }) => ["queued", "running"].includes(status);

export const isPruned = ({ status, sweep_trial: trial }) =>
  status === "cancelled" && Boolean(trial?.was_pruned);

export const statusName = (status) => (status === "created" ? "Not started" : format.capital(status));

export const statusBadge = ({ status, phase }) =>
  badge(status, phase ? format.capital(phase) : statusName(status));

export const stoppedEarly = ({ status, current_step: step, total_steps: total }) =>
  status === "completed" && step < total;

export function stepsDone(project) {
  const { current_step: step, total_steps: total } = project;
  if (!total) return step ? format.counted(step, "step") : "No steps yet";
  return `${stoppedEarly(project) ? "Stopped early at step" : "Step"} ${format.count(step)} of ${format.count(total)}`;
}

export function outlook(project) {
  if (project.queue_position) {
    const place =
      project.queue_position === 1 ? "Next in the queue" : `Number ${project.queue_position} in the queue`;
    const wait = project.expected_start_at && -format.secondsBetween(project.expected_start_at);
    return wait > 5 ? `${place}, starts in about ${format.duration(wait)}` : place;
  }
  if (project.eta_seconds) return `${format.duration(project.eta_seconds)} left`;
  const seconds = project.status === "completed" && project.running_seconds;
  return seconds ? `Took ${format.duration(seconds)}` : "";
}
