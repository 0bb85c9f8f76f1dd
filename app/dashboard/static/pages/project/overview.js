// A project's latest figures, and a chart of each metric that its steps have.

import { download, projectPath } from "../../api.js";
import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card, figures } from "../../parts/blocks.js";
import { button, link } from "../../parts/buttons.js";
import { chart } from "../../parts/chart.js";
import { leadingScore, lineOf, logSwitch, metric, metricNames } from "../../parts/metrics.js";
import { fromEvalLoss, heldOutValue, measureOf, throughput, trainingValue } from "../../parts/outcome.js";
import { empty, waiting } from "../../parts/states.js";

const MACHINERY = ["learning_rate", "tokens_per_second", "memory_bytes"];
// Any other metric says what has been learnt, and is drawn straight after the main chart.
const FOLDED = /^(grad_norm|skipped|perplexity|loss\b|ungraded_share)|\/(router|next_token)$/;
const BEFORE_STEPS = {
  created: ["Not started yet", "Press Start, and its curves will be drawn here as it trains."],
  queued: ["Waiting for a worker", "It starts by itself, and its curves will be drawn here."],
  running: [
    "Getting ready",
    "The worker reads the data, loads the model and plans its memory. The Log tab has more.",
  ],
  paused: ["Paused before its first step", "Press Resume to put it back in the queue."],
};

export function overview(run) {
  const [element, latest, before] = [h(".stack"), h(".card.latest"), h(".card")];
  const charts = h(".stack", latest, mainCard(run), smallCharts(run));
  const drawLatest = redrawer(latest, figures);
  const drawBefore = redrawer(before, (loaded, words) =>
    loaded ? empty("curve", ...words) : waiting("Loading the curves."),
  );
  run.watch(["project", "curves", "log", "files"], () => {
    const shown = run.series?.loss ? charts : before;
    if (element.firstChild !== shown) fill(element, shown);
    drawBefore(Boolean(run.series), whyNoSteps(run));
    drawLatest(latestFigures(run));
  });
  return element;
}

function whyNoSteps({ project: { status }, log }) {
  if (status in BEFORE_STEPS) return BEFORE_STEPS[status];
  if (log.text) return ["It took no steps", "The Log tab says what happened."];
  return status === "cancelled"
    ? ["Cancelled before it started", "Press Start again to put it back in the queue."]
    : ["It took no steps", "It ended before a worker had begun to train it."];
}

function latestFigures({ project, series, documents: { report, plan }, ofPictures }) {
  const name = measureOf(project);
  const { shown } = metric(name);
  const from = (value) => value != null && `from ${shown(value)}`;
  const heldOut = heldOutValue(project, series);
  const measured = series?.eval_loss?.steps.at(-1) ?? project.eval_step; // a sweep's own are in no curve
  const when =
    heldOut == null
      ? project.eval_loss != null && `${shown(fromEvalLoss(name, project.eval_loss))} before training`
      : measured && `at step ${format.count(measured)}`;
  const score = leadingScore(series ?? {}, report);
  return [
    [`Training ${name}`, shown(trainingValue(project)), from(series?.[name]?.values[0])],
    [
      `Held-out ${name}`,
      shown(heldOut),
      from(fromEvalLoss(name, report?.eval_loss_before)) || when || "not measured",
    ],
    ...(score ? [[score.label, score.shown(score.value), score.detail]] : []),
    [
      "Throughput",
      format.count(throughput(project, report)),
      `${ofPictures ? "latent " : ""}tokens a second`,
    ],
    [
      report ? "Peak memory" : "Memory",
      format.bytes(report?.peak_memory_bytes ?? project.memory_bytes),
      plan && `of ${format.bytes(plan.memory_budget_bytes)}`,
    ],
  ];
}

/** A metric on the training data and on the held-out data, where the base model's is at step 0. */
function bothLines({ series, documents: { report } }, name) {
  const [training, heldOut] = [
    lineOf(name, series ?? {}, "Training", 0),
    lineOf(`eval_${name}`, series ?? {}, "Held-out", 1),
  ];
  const before = report?.held_out_before?.[name];
  if (heldOut.steps && before != null)
    Object.assign(heldOut, { steps: [0, ...heldOut.steps], values: [before, ...heldOut.values] });
  return [training, heldOut];
}

/** An edit may change what a run is judged by, so the card is made for each measure. */
function mainCard(run) {
  const element = h(".slot");
  let redraw;
  const draw = redrawer(element, (name) => {
    const [made, again] = measureCard(run, name);
    redraw = again;
    return made;
  });
  run.watch(["curves", "files"], () => {
    draw(measureOf(run.project));
    redraw();
  });
  return element;
}

/** An element, and the function that draws it again. */
function measureCard(run, name) {
  const [picture, draw] = chart(format.capital(name), true);
  const [logBox, isLog] = logSwitch(redraw);

  function redraw() {
    draw({ ...metric(name), lines: bothLines(run, name), log: isLog() });
  }

  const answers =
    name === "reward" && link("Read its answers", `#/projects/${run.id}/results`, { small: true });
  const csv = button("CSV", () => download(projectPath(run.id, "metrics.csv")), {
    icon: "download",
    small: true,
    title: "Every step's metrics",
  });
  return [card(format.capital(name), [answers || logBox, csv], picture), redraw];
}

/** An element, and the function that draws it again. */
function smallCard(run, name, title) {
  const [picture, draw] = chart(title);
  function redraw() {
    const limit = name === "memory_bytes" ? run.documents.plan?.memory_budget_bytes : undefined;
    const lines = MACHINERY.includes(name)
      ? [lineOf(name, run.series, limit ? "In use" : title, 0)]
      : bothLines(run, name).slice(0, name === "loss" ? 1 : 2); // the held-out one is minus the reward
    draw({ ...metric(name), lines, limit });
  }
  return [card(title, null, picture), redraw];
}

function smallCharts(run) {
  const [learnt, machinery, folded] = [h(".small-charts.learnt"), h(".small-charts"), h(".small-charts")];
  const more = h("details", h("summary", "More metrics"), folded);
  const gridOf = (name) => (MACHINERY.includes(name) ? machinery : FOLDED.test(name) ? folded : learnt);
  let [drawn, redraws] = [null, []];
  run.watch(["curves", "files"], () => {
    const found = metricNames(run.series ?? {});
    if (drawn !== (drawn = JSON.stringify(found))) {
      for (const grid of [learnt, machinery, folded]) fill(grid);
      const names = new Set(found.map((name) => name.replace(/^eval_/, "")));
      names.delete(measureOf(run.project));
      const isPart = (name) => name.startsWith("reward/");
      redraws = [...names]
        .sort((one, other) => isPart(other) - isPart(one))
        .map((name) => {
          const [element, redraw] = smallCard(
            run,
            name,
            metric(found.includes(name) ? name : `eval_${name}`).label,
          );
          gridOf(name).append(element);
          return redraw;
        });
      more.hidden = !folded.firstChild;
    }
    for (const redraw of redraws) redraw();
  });
  return [learnt, machinery, more];
}
