// A box to try a project's heads on one input.

import { api, projectPath } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { card, meter } from "../../parts/blocks.js";
import { notice, waiting } from "../../parts/states.js";
import { inputParts } from "./file_choice.js";
import { jobForm, labelled, sendOnEnter } from "../../parts/job_form.js";

const TOP_LABELS = 5;
const SHOWN_NUMBERS = 8; // of a vector

/** An input of /predict, from the text of each of its parts. */
function inputOf({ prompt, completion, text, text_pair: second }) {
  if (second) return { text, text_pair: second };
  if (!completion) return prompt ?? text;
  return [
    { role: "user", content: prompt },
    { role: "assistant", content: completion },
  ];
}

export function tryHeads(run) {
  const parts = Object.entries(inputParts(run.description));
  const boxes = parts.map(() => h("textarea", { rows: 1, required: true, onkeydown: sendOnEnter }));
  const result = h(".slot", { role: "status" });

  async function predict() {
    const texts = boxes.map((box) => box.value);
    fill(result, waiting("Predicting. The first answer waits for the model to load."));
    const input = inputOf(Object.fromEntries(parts.map(([part], at) => [part, texts[at]])));
    const body = { inputs: [input], top_labels: TOP_LABELS };
    const { data, truncated } = await api(projectPath(run.id, "predict"), {
      body,
      signal: run.signal,
    }).finally(() => fill(result));
    const heads = Object.entries(data[0]).map(([name, found]) =>
      h(".answer", h("h3", name), Array.isArray(found) ? byWord(texts[0], found) : prediction(found)),
    );
    const cut = "The text is longer than `max_seq_length`, so the model read only part of it.";
    fill(result, truncated.length > 0 && notice("warn", cut), h(".heads", heads));
  }

  const fields = boxes.map((box, at) => labelled(parts[at][1], box));
  return card("Try it", null, jobForm("Predict", fields, predict), result);
}

function headline({ label, value }) {
  if (label !== undefined) return [label].flat().join(", ") || "No label";
  const numbers = [value].flat();
  return (
    numbers.slice(0, SHOWN_NUMBERS).map(format.number).join(", ") +
    (numbers.length > SHOWN_NUMBERS ? ", …" : "")
  );
}

function prediction(found) {
  // An object lists labels that are whole numbers in their own order, whatever order they were sent in.
  const likeliest = Object.entries(found.probabilities ?? {}).sort(([, one], [, other]) => other - one);
  const bars = likeliest.map(([label, share]) => [
    h("span.clipped", { title: label }, label),
    meter(share, label),
    h("span.muted", share < 0.001 ? "<0.1%" : format.percent(share)),
  ]);
  return [h("p.predicted", headline(found)), bars.length > 0 && h(".likeliest", bars)];
}

function byWord(text, found) {
  const words = text.match(/\S+/g);
  return h(
    ".row",
    found.map((each, at) => h(".word", h("span", words[at]), h("span.tag", headline(each)))),
  );
}
