// The base beside the result: measures, the mistakes behind them, sample answers and sample pictures.

import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card, table } from "../../parts/blocks.js";
import { link } from "../../parts/buttons.js";
import { isShare, metric } from "../../parts/metrics.js";
import { empty, notice, waiting } from "../../parts/states.js";
import { answer } from "./answers.js";
import { classCards } from "./classes.js";
import { evaluateCard } from "./evaluate.js";
import { gradedAnswers } from "./graded_answers.js";
import { labelled } from "../../parts/job_form.js";
import { pictures } from "./pictures.js";
import { wrongRows } from "./wrong_rows.js";

export function results(run) {
  const [first, details, evaluating, last] = [h(".slot"), h(".slot"), h(".slot"), h(".slot")];
  const drawFirst = redrawer(first, (loaded, report, evaluations, hasMore) => {
    if (report) return measures(report, evaluations);
    const text = "Measures and sample answers, before and after, appear when training has completed.";
    return !hasMore && h(".card", loaded ? empty("check", "No results yet", text) : waiting("Loading."));
  });
  const drawDetails = redrawer(details, (found) => found.length > 0 && detailsOf(run, found));
  const drawEvaluating = redrawer(evaluating, (possible) => possible && evaluateCard(run));
  const drawLast = redrawer(
    last,
    (report) =>
      report && [
        report.kind !== "images" && report.writes_text !== false && samples(run, report.samples ?? []),
        report.notes.map((note) => notice("info", note)),
      ],
  );
  run.watch(["files"], () => {
    const { report, pictures: drawn } = run.documents;
    const evaluations = evaluationsOf(run);
    drawFirst(Boolean(run.files), report, evaluations, Boolean(drawn) || run.has("graded_answers.jsonl"));
    // An evaluation with several measures has one file of rows.
    const withRows = Map.groupBy(
      evaluations.filter(({ path }) => run.has(path)),
      ({ path }) => path,
    );
    drawDetails([...withRows.values()].map(([each]) => each));
    drawEvaluating(Boolean(run.description));
    drawLast(report);
  });
  return h(".stack", pictures(run), first, gradedAnswers(run), details, evaluating, last);
}

/** Those of the jobs, the newest first, and then training's. `path` is where its rows are, if it has any. */
function evaluationsOf({ jobs, documents: { report } }) {
  const sources = [...jobs, { id: null, result: report }];
  return sources.flatMap(({ id, created_at: time, result }) =>
    (result?.evaluations ?? []).map((each) => ({
      ...each,
      job: id,
      title: id ? `${each.name}, ${format.moment(time)}` : each.name,
      path: `${id ? `${id}/` : ""}evaluations/${each.name}.jsonl`,
    })),
  );
}

function detailsOf(run, evaluations) {
  const body = h(".stack");
  const show = (chosen) => fill(body, chosen.classes && classCards(chosen), wrongRows(run, chosen));
  const choice = h(
    "select",
    { onchange: () => show(evaluations[choice.selectedIndex]) },
    evaluations.map(({ title }) => h("option", title)),
  );
  show(evaluations[0]);
  return [evaluations.length > 1 && h(".which", labelled("Look into", choice)), body];
}

function score(measure, { value, low, high } = {}) {
  const { shown } = metric(measure);
  const interval = low != null && high != null && h("p.muted", `${shown(low)} to ${shown(high)}`);
  return [h("b", shown(value)), interval];
}

function change(measure, before, after) {
  if (before == null || after == null || before === after) return format.NONE;
  const lowerIsBetter = /loss|perplexity|error|mse|mae|bad_reward/.test(measure.split("/")[0]);
  const judged = lowerIsBetter || /acc|f1|match|reward|pass_rate|margin|cosine/.test(measure);
  const tone = !judged ? "muted" : after < before === lowerIsBetter ? "better" : "worse";
  const gap = Math.abs(after - before);
  const size = isShare(measure)
    ? format.percent(gap).replace("%", " points")
    : before > 0
      ? format.percent(gap / before)
      : format.number(gap);
  return h(`span.${tone}`, `${after < before ? "↓" : "↑"}\u00a0${size}`);
}

const withInterval = (value, [low, high] = []) => ({ value, low, high });

function measures(report, evaluations) {
  const isTelling = ([name, value]) =>
    !("reward" in report.held_out_after && (name === "loss" || (name === "ungraded_share" && !value)));
  const heldOut = Object.entries(report.held_out_after)
    .filter(isTelling)
    .map(([measure, value]) => ({
      title: "Held-out data",
      measure,
      base: withInterval(report.held_out_before[measure], report.held_out_intervals_before?.[measure]),
      result: withInterval(value, report.held_out_intervals_after?.[measure]),
    }));
  const rows = [...heldOut, ...evaluations].map(({ title, measure, examples, base, result }) => [
    [
      measure === "loss" ? "Loss" : metric(measure).label,
      h("p.muted", title, examples && `, ${format.counted(examples, "example")}`),
    ],
    score(measure, base ?? {}),
    score(measure, result ?? {}),
    change(measure, base?.value, result?.value),
  ]);
  const none = h("p.muted", "Nothing was held out or evaluated, so there is nothing to measure it by.");
  return card(
    "Evaluations",
    null,
    rows.length ? table("Evaluations", ["Measure", "Before", "After", "Change"], rows) : none,
  );
}

function samples(run, found) {
  const pairs = found.map((sample) =>
    h(
      ".exchange",
      h("p.prompt", sample.prompt),
      answer("Before", sample.before, false, sample.before_reasoning),
      answer("After", sample.after, true, sample.after_reasoning),
    ),
  );
  const none = h("p.muted", "This project had no sample prompts.");
  return card(
    "Samples",
    link("Ask your own", `#/projects/${run.id}/chat`, { icon: "chat", small: true }),
    pairs.length ? pairs : none,
  );
}
