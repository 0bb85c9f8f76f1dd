// What a run came to, and with which settings. Every page takes these from here, so that they agree.

import * as format from "../format.js";

// The settings whose `auto` a plan resolves, each with its name there.
const IN_PLAN = {
  batch_size: "examples_per_step",
  compile: "compiled",
  micro_batch_tokens: "micro_batch_tokens",
  mixed_precision: "mixed_precision",
  parallelism: "parallelism",
  use_gradient_checkpointing: "gradient_checkpointing",
};

/** What a run is judged by. With a grader, the training loss says little, and `eval_loss` is minus the reward. */
export const measureOf = (project) => (asItRan(project).grader ? "reward" : "loss");

/** Such a measure's value, for an `eval_loss`. */
export const fromEvalLoss = (measure, value) => (value != null && measure === "reward" ? 0 - value : value);

export const trainingValue = (project) => project[`current_${measureOf(project)}`];

/** The measure of trained weights. Until a run's first evaluation, `eval_loss` is the base model's. */
export function heldOutValue(project, series) {
  const isTrained =
    project.status === "completed" || project.eval_step > 0 || series?.eval_loss?.steps.length;
  return isTrained ? fromEvalLoss(measureOf(project), project.eval_loss) : null;
}

/** The mean over a completed run, and over the latest steps of any other. */
export const throughput = (project, report) => report?.tokens_per_second ?? project.tokens_per_second;

/** A project with the settings that made its curves, though it may have been edited since. */
export const asItRan = (project) => ({ ...project, ...project.settings_before_edit });

/** By the name of each setting that was `auto`: the `value` that it became and the `reason`, where known. */
export function automatic(project, report, firstPlan) {
  const [ran, plan] = [asItRan(project), report?.plan ?? firstPlan ?? {}];
  const explained = report?.auto_settings ?? plan.auto_settings ?? [];
  const wasAuto = (name) => ran[name] === "auto" || explained.some(({ setting }) => setting === name);
  const found = Object.keys(ran)
    .filter((name) => wasAuto(name) && !(name === "num_epochs" && ran.max_steps))
    .map((name) => {
      const { value, reason } = explained.find(({ setting }) => setting === name) ?? {};
      const candidates = [value, report?.spec?.[name], plan[IN_PLAN[name]]];
      return [name, { value: candidates.find((each) => each != null && each !== "auto"), reason }];
    });
  return Object.fromEntries(found.filter(([, { value }]) => value !== undefined));
}

/** A setting's value, without a group's unset parts or a computed number's last digits. */
export function shownSetting(value) {
  const lean = (_, part) =>
    typeof part === "number" && !Number.isInteger(part) ? Number(part.toPrecision(6)) : (part ?? undefined);
  return value == null || typeof value === "string" ? format.setting(value) : JSON.stringify(value, lean);
}
