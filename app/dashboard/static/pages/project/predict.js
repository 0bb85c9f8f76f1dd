// Putting a trained model to use: on one input, if it has heads, and on every row of a file.

import { h, redrawer } from "../../dom.js";
import { card } from "../../parts/blocks.js";
import { empty, waiting } from "../../parts/states.js";
import { fileChoice, inputParts } from "./file_choice.js";
import { jobForm, labelled } from "../../parts/job_form.js";
import { jobList } from "./jobs.js";
import { tryHeads } from "./try_heads.js";

export function predict(run) {
  const element = h(".stack");
  const draw = redrawer(element, (loaded, ready, ofPictures) => {
    if (ready) return [run.description.heads.length > 0 && tryHeads(run), onFile(run)];
    const [title, text] = ofPictures
      ? ["This model draws, and does not predict", "Its pictures are in the Results tab."]
      : [
          "No model to predict with yet",
          "When training has completed, it can label or answer a whole file here.",
        ];
    return h(".card", loaded ? empty("file", title, text) : waiting("Loading."));
  });
  run.watch(["files"], () => draw(Boolean(run.files), Boolean(run.description), run.ofPictures));
  return element;
}

function onFile(run) {
  const hasHeads = run.description.heads.length > 0;
  const [file, chosen] = fileChoice(run, () => inputParts(run.description));
  const length = h("input", { type: "number", min: 1, value: 256, required: true });

  function start() {
    const { id, columns } = chosen();
    return run.startJob("predictions", { dataset_id: id, columns, max_new_tokens: length.valueAsNumber });
  }

  const text = `The file comes back with the model's ${hasHeads ? "labels" : "answers"} in new columns.`;
  return card(
    "Predict on a file",
    h("span.muted", text),
    file,
    jobForm("Predict on every row", [!hasHeads && labelled("Longest answer, in tokens", length)], start),
    jobList(run, ({ kind }) => kind === "predict"),
  );
}
