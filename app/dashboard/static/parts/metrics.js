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
  eval_perplexity: { label: "Held-out perplexity" },
  skipped: { label: "Skipped steps", noisy: false, fromZero: true },
};
const BOOKKEEPING = ["epoch", "tokens", "seconds"];

export const metric = (name) => ({
  label: name,
  shown: format.number,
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
