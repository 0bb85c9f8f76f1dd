// A project's latest figures, and its curves.

import { download, projectPath } from "../../api.js";
import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card, figures } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { chart } from "../../parts/chart.js";
import { lineOf, logSwitch, metric, metricNames } from "../../parts/metrics.js";
import { empty, waiting } from "../../parts/states.js";

const ALWAYS = ["learning_rate", "tokens_per_second", "memory_bytes"];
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
  const [element, latest, before] = [h(".stack"), h(".card"), h(".card")];
  const charts = h(
    ".stack",
    latest,
    lossCard(run),
    h(
      ".small-charts",
      ALWAYS.map((name) => smallCard(run, name)),
    ),
    others(run),
  );
  const drawLatest = redrawer(latest, figures);
  const drawBefore = redrawer(before, (loaded, status) => {
    const words = BEFORE_STEPS[status] ?? ["It took no steps", "The Log tab says what happened."];
    return loaded ? empty("curve", ...words) : waiting("Loading the curves.");
  });
  run.watch(["project", "curves", "files"], () => {
    const shown = run.series?.epoch ? charts : before;
    if (element.firstChild !== shown) fill(element, shown);
    drawBefore(Boolean(run.series), run.project.status);
    drawLatest(latestFigures(run));
  });
  return element;
}

function latestFigures({ project, series, documents: { report, plan }, ofPictures }) {
  const from = (value) => value != null && `from ${format.loss(value)}`;
  const measured = series?.eval_loss?.steps.at(-1);
  const when = measured ? `at step ${format.count(measured)}` : "before training";
  const memory = report?.peak_memory_bytes ?? project.memory_bytes;
  return [
    ["Training loss", format.loss(project.current_loss), from(series?.loss?.values[0])],
    [
      "Held-out loss",
      format.loss(project.eval_loss),
      from(report?.eval_loss_before) || (project.eval_loss == null ? "not measured" : when),
    ],
    [
      "Throughput",
      format.count(report?.tokens_per_second ?? project.tokens_per_second),
      `${ofPictures ? "latent " : ""}tokens a second`,
    ],
    [
      report ? "Peak memory" : "Memory",
      format.bytes(memory),
      plan && `of ${format.bytes(plan.memory_budget_bytes)}`,
    ],
  ];
}

function lossCard(run) {
  const [picture, draw] = chart("Loss", true);
  const [logBox, isLog] = logSwitch(redraw);

  function redraw() {
    const [series, before] = [run.series ?? {}, run.documents.report?.eval_loss_before];
    const heldOut = lineOf("eval_loss", series, "Held-out", 1);
    if (heldOut.steps && before != null)
      Object.assign(heldOut, { steps: [0, ...heldOut.steps], values: [before, ...heldOut.values] });
    draw({ ...metric("loss"), lines: [lineOf("loss", series, "Training", 0), heldOut], log: isLog() });
  }

  run.watch(["curves", "files"], redraw);
  const csv = button("CSV", () => download(projectPath(run.id, "metrics.csv")), {
    icon: "download",
    small: true,
    title: "Every step's metrics",
  });
  return card("Loss", [logBox, csv], picture);
}

function smallCard(run, name) {
  const about = metric(name);
  const [picture, draw] = chart(about.label);
  run.watch(["curves", "files"], () => {
    const limit = name === "memory_bytes" ? run.documents.plan?.memory_budget_bytes : undefined;
    draw({ ...about, lines: [lineOf(name, run.series ?? {}, limit ? "In use" : about.label, 0)], limit });
  });
  return card(about.label, null, picture);
}

function others(run) {
  const [grid, drawn] = [h(".small-charts"), new Set(["loss", "eval_loss", ...ALWAYS])];
  run.watch(["curves"], () => {
    for (const name of metricNames(run.series ?? {}).filter((name) => !drawn.has(name))) {
      drawn.add(name);
      grid.append(smallCard(run, name));
    }
  });
  return h("details", h("summary", "More metrics"), grid);
}
