// One sweep: its best trial, and the curves and the table of them all.

import { leaveFor } from "../../address.js";
import { api } from "../../api.js";
import { h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { every } from "../../live.js";
import { badge, card, figures, heading, meter, prose, swatch, table } from "../../parts/blocks.js";
import { button, confirmed, link } from "../../parts/buttons.js";
import { chart } from "../../parts/chart.js";
import { metric } from "../../parts/metrics.js";
import { fromEvalLoss } from "../../parts/outcome.js";
import { linkNotice, notice } from "../../parts/states.js";

const PLOTTED = 8; // as many as there are colours
const UNDER_WAY = ["queued", "running", "paused"];

export default async function sweepPage({ parts: [id], signal }) {
  const [[top, progress, best, trials], [trouble, onLink]] = [
    [1, 2, 3, 4].map(() => h(".slot")),
    linkNotice(),
  ];
  const get = () => api(`sweeps/${id}`, { signal });
  const refresh = async () => draw(await get());
  const first = await get();
  const { measure } = first;
  const [plot, drawPlot] = chart(`Held-out ${measure} of the trials`, true);
  const curves = card(
    `Held-out ${measure}`,
    h("span.muted", "by the share of a trial's steps that are done"),
    plot,
  );
  const drawTop = redrawer(top, (sweep) => header(sweep, refresh, signal));
  const [drawProgress, drawBest] = [redrawer(progress, progressBar), redrawer(best, bestCard)];
  const drawTrials = redrawer(trials, trialsCard);

  function draw(sweep) {
    const plotted = sweep.trials
      .filter(({ curve }) => curve.length)
      .sort((one, other) => rank(one, sweep) - rank(other, sweep))
      .slice(0, PLOTTED)
      .sort((one, other) => one.number - other.number);
    // Each part gets only what it shows, so that a trial's progress does not take the focus from a button.
    drawTop({ ...sweep, trials: null, best: null });
    drawProgress(
      sweep.status,
      sweep.trials.map(({ status }) => status),
      sweep.max_trials,
    );
    drawBest(sweep.best, sweep.status, measure);
    drawTrials(
      sweep.trials,
      sweep.best?.number,
      plotted.map(({ number }) => number),
      measure,
    );
    curves.hidden = !plotted.length;
    const lines = plotted.map((trial, color) => line(trial, color, measure));
    drawPlot({ lines, shown: metric(measure).shown, inPercent: true });
  }
  draw(first);
  every(2, signal, refresh, onLink);
  return [top, trouble, progress, best, curves, trials];
}

const rank = ({ number, eval_loss: loss }, { best }) => (number === best?.number ? -1e30 : (loss ?? 1e30));

const line = ({ number, curve }, color, measure) => ({
  label: `Trial ${number}`,
  color,
  dots: true,
  steps: curve.map(([share]) => Math.round(100 * share)),
  values: curve.map(([, loss]) => fromEvalLoss(measure, loss)),
});

export const heldOut = (trial, measure) => metric(measure).shown(fromEvalLoss(measure, trial?.eval_loss));

const shownValue = (value) =>
  typeof value === "number" ? format.number(value) : format.setting(value ?? "auto");

function header(sweep, refresh, signal) {
  const [path, name] = [`sweeps/${sweep.id}`, format.sweepName(sweep)];
  const named = `“${format.shortened(name, 80)}”`;

  async function cancel() {
    const text = "Trials that have not ended are cancelled. Completed ones keep their results.";
    if (!(await confirmed(`Cancel ${named}?`, text, "Cancel the sweep"))) return;
    await api(`${path}/cancel`, { method: "POST" });
    await refresh();
  }

  async function remove() {
    const box = h("input", { type: "checkbox" });
    const choice = h("label.check", box, "Delete its trials too, with the best one and all their results");
    if (
      !(await confirmed(
        `Delete ${named}?`,
        "Its trials stay as projects, unless you tick the box.",
        "Delete the sweep",
        choice,
      ))
    )
      return;
    await api(`${path}?projects=${box.checked}`, { method: "DELETE" });
    leaveFor("/sweeps", signal);
  }

  const about = [
    format.modelName(sweep.base_model),
    format.moment(sweep.created_at),
    sweep.owner_name && `by ${sweep.owner_name}`,
  ];
  const action =
    sweep.status === "running"
      ? button("Cancel", cancel, { icon: "close" })
      : button("Delete", remove, { icon: "trash", bare: true });
  return [
    heading(name, about.filter(Boolean).join(" · "), action),
    sweep.note && notice(sweep.status === "failed" ? "bad" : "warn", sweep.note),
  ];
}

function progressBar(status, statuses, most) {
  const ended = statuses.filter((each) => !UNDER_WAY.includes(each)).length;
  const total = status === "running" ? most : statuses.length;
  return h(
    ".gauge",
    meter(total ? ended / total : 0, "Progress", status),
    h(".row.apart", h("span.muted", `${ended} of ${format.counted(total, "trial")} ended`), badge(status)),
  );
}

function bestCard(best, status, measure) {
  if (!best) return null;
  const project = `#/projects/${best.project_id}`;
  const actions = best.project_id && [
    link("Clone it", `${project}/clone`, { icon: "copy" }),
    link("Open the best", project, { primary: true }),
  ];
  const settings = Object.entries(best.settings).map(([name, value]) => [name, shownValue(value)]);
  return card(
    `${status === "running" ? "The best so far" : "The best"} is trial ${best.number}`,
    actions || h("span.muted", "Its project has been deleted."),
    h(".best-trial", figures([[`Held-out ${measure}`, heldOut(best, measure)], ...settings])),
  );
}

function trialsCard(trials, best, plotted, measure) {
  if (!trials.length) return card("Trials", null, h("p.muted", "No trial has been made."));
  const varied = [...new Set(trials.flatMap((trial) => Object.keys(trial.settings)))];
  const rows = trials.map(({ number, project_id: project, ...trial }) => [
    h(
      "span.trial-name",
      swatch(plotted.includes(number) ? plotted.indexOf(number) : null),
      h(project ? "a" : "span", { href: project && `#/projects/${project}` }, `Trial ${number}`),
    ),
    heldOut(trial, measure),
    [
      number === best ? h("span.badge.info", "Best") : trialBadge(trial),
      trial.error_message && h("p.muted.cause", prose(trial.error_message)),
    ],
    ...varied.map((name) => shownValue(trial.settings[name])),
  ]);
  const hint =
    "A trial pauses early in its run, until it can be compared with the others. A weak one is then pruned.";
  return card(
    "Trials",
    null,
    table("Trials", ["Trial", `Held-out ${measure}`, "Status", ...varied], rows),
    trials.some(({ status }) => ["paused", "pruned"].includes(status)) && h("p.hint", hint),
  );
}

function trialBadge({ status, curve }) {
  const share = curve.length > 0 && format.percent(curve.at(-1)[0]);
  if (!share || !["pruned", "paused"].includes(status)) return badge(status);
  return badge(status === "pruned" ? "cancelled" : status, `${format.capital(status)} at ${share}`);
}
