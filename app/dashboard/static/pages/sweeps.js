// The list of sweeps, and one sweep with the table of its trials.

import { api } from "../api.js";
import { h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { badge, card, heading, table } from "../parts/blocks.js";
import { button, confirmed, link } from "../parts/buttons.js";
import { empty, linkNotice, notice } from "../parts/states.js";

const LISTED = 100;

export default async function sweeps({ parts: [id], signal }) {
  const [content, [trouble, onLink]] = [h(".stack"), linkNotice()];
  const draw = redrawer(content, (found) => (id ? one(found, refresh) : all(found)));
  async function refresh() {
    draw(await api(id ? `sweeps/${id}` : `sweeps?limit=${LISTED}`, { signal }));
  }
  await refresh();
  every(2, signal, refresh, onLink);
  return [trouble, content];
}

const nameOf = (sweep) => sweep.name ?? format.modelName(sweep.base_model);

function all({ data, has_more: more }) {
  const rows = data.map((sweep) => [
    h("a", { href: `#/sweeps/${sweep.id}` }, nameOf(sweep)),
    badge(sweep.status),
    format.loss(sweep.best?.eval_loss),
    format.ago(sweep.created_at),
  ]);
  const advice = "Start one with `loraworks sweeps submit job.yaml`.";
  return [
    heading("Sweeps", "Each trains a job with several settings, and names the best."),
    h(
      ".card",
      rows.length
        ? table("Sweeps", ["Name", "Status", "Best held-out loss", "Created"], rows)
        : empty("search", "No sweeps yet", advice),
      more && h("p.muted", `These are the newest ${LISTED}.`),
    ),
  ];
}

function one(sweep, refresh) {
  async function cancel() {
    const text = "Trials that have not ended are cancelled. Completed ones keep their results.";
    if (!(await confirmed("Cancel this sweep?", text, "Cancel the sweep"))) return;
    await api(`sweeps/${sweep.id}/cancel`, { method: "POST" });
    await refresh();
  }

  async function remove() {
    if (!(await confirmed("Delete this sweep?", "Its trials stay as projects.", "Delete the sweep"))) return;
    await api(`sweeps/${sweep.id}`, { method: "DELETE" });
    location.hash = "/sweeps";
  }

  const { trials, best } = sweep;
  const varied = [...new Set(trials.flatMap((trial) => Object.keys(trial.settings)))];
  const rows = trials.map((trial) => [
    trial.project_id
      ? h("a", { href: `#/projects/${trial.project_id}` }, `Trial ${trial.number}`)
      : `Trial ${trial.number}`,
    ...varied.map((name) => format.setting(trial.settings[name] ?? "auto")),
    trial.number === best?.number ? badge("completed", "Best") : trialBadge(trial),
    format.loss(trial.eval_loss),
  ]);
  return [
    heading(
      nameOf(sweep),
      `${trials.length} of ${format.counted(sweep.max_trials, "trial")}`,
      sweep.status === "running" ? button("Cancel", cancel) : button("Delete", remove),
      best?.project_id && link("Open the best", `#/projects/${best.project_id}`, { primary: true }),
    ),
    sweep.note && notice(sweep.status === "failed" ? "bad" : "warn", sweep.note),
    card("Trials", badge(sweep.status), table("Trials", ["Trial", ...varied, "Status", "Held-out loss"], rows)),
  ];
}

const trialBadge = ({ status, curve }) =>
  status === "pruned" ? badge("cancelled", `Pruned at ${format.percent(curve.at(-1)[0])}`) : badge(status);
