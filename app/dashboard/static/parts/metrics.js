// What each metric is called, and how it is drawn.

import { h } from "../dom.js";
import * as format from "../format.js";

const METRICS = {
  loss: { label: "Training loss", shown: format.loss },
  eval_loss: { label: "Held-out loss", shown: format.loss },
  learning_rate: { label: "Learning rate", noisy: false, fromZero: true },
  tokens_per_second: { label: "Tokens a second", shown: format.count, fromZero: true },
  memory_bytes: { label: "Memory", shown: format.bytes, bytes: true, noisy: false, fromZero: true },
  grad_norm: { label: "Gradient norm" },
  completion_length: { label: "Answer length, in tokens", fromZero: true },
  truncated_share: { label: "Answers cut off", fromZero: true },
  no_signal_share: { label: "Groups with equal rewards", fromZero: true },
  ungraded_share: { label: "Answers that the grader failed on", fromZero: true },
  eval_perplexity: { label: "Held-out perplexity" },
  skipped: { label: "Skipped steps", noisy: false, fromZero: true },
};
const BOOKKEEPING = ["epoch", "tokens", "seconds"];

const ABBREVIATIONS = /^(kl|f1|mae)(?=$|[ _])/;

/** "eval_accuracy/mood" is "Held-out accuracy (mood)". */
function measureName(name) {
  const [, heldOut, measure, part] = /^(eval_)?([^/]*)(?:\/(.*))?$/s.exec(name);
  const words = measure.replace(ABBREVIATIONS, (short) => short.toUpperCase());
  return format.capital(`${heldOut ? "held-out " : ""}${words}${part ? ` (${part})` : ""}`);
}

/** Whether a measure is a share of the rows, and so is shown in percent. */
export const isShare = (name) => /^(\w+_)?(accuracy|f1|share|pass_rate)(\/|$)/.test(name);

/** Any name will do, so that a new figure in metrics.jsonl needs no line here. */
export const metric = (name) => ({
  label: measureName(name),
  shown: isShare(name) ? format.percent : format.number,
  highest: isShare(name.replace(/^eval_/, "")) ? 1 : undefined,
  noisy: !name.startsWith("eval_"),
  ...METRICS[name],
});

/** Of some runs' series, the usual ones first. */
export function metricNames(...runs) {
  const found = new Set(runs.flatMap(Object.keys));
  return [...new Set([...Object.keys(METRICS), ...found])].filter(
    (name) => found.has(name) && !BOOKKEEPING.includes(name),
  );
}

export function lineOf(name, series, label, color) {
  const { steps, values, means } = series[name] ?? {};
  return {
    label,
    color,
    steps,
    values,
    means: metric(name).noisy ? means : undefined,
    dots: /^(eval_|skipped$)/.test(name),
  };
}

export function logSwitch(onChange) {
  const box = h("input", { type: "checkbox", onchange: () => onChange() });
  return [h("label.check", box, "Log scale"), () => box.checked];
}

// The measures that say more than a loss does, the most telling first.
const SCORES = [/^(accuracy|f1)\/(?!next_token$)/, /^(mae|cosine)\//];

/** The one score of a run that a reader most wants, if it has any: { name, label, shown, value, detail }. */
export function leadingScore(series, report) {
  const names = Object.keys(series).filter((name) => series[name].steps.length);
  const name = SCORES.map((pattern) =>
    names.find((each) => each.startsWith("eval_") && pattern.test(each.slice("eval_".length))),
  ).find(Boolean);
  if (!name) return null;
  const exported = report?.held_out_after?.[name.slice("eval_".length)];
  const [{ steps, values }, [label, part]] = [series[name], metric(name).label.split(/ \((.*)\)$/s)];
  const detail = [part, exported == null && `at step ${format.count(steps.at(-1))}`]
    .filter(Boolean)
    .join(", ");
  return { name, label, shown: metric(name).shown, value: exported ?? values.at(-1), detail };
}
