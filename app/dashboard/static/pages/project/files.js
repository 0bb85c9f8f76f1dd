// The downloads of a project's training. A follow-up job's are listed with that job.

import { artifactPath, download } from "../../api.js";
import { h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { icon } from "../../parts/icons.js";
import { empty, waiting } from "../../parts/states.js";
import { exportCards } from "./exports.js";

// In the order that they are listed in.
const ABOUT = {
  adapter: "For PEFT and vLLM, with the tokenizer and a model card",
  model: "The whole model, for transformers",
  "lora_model.safetensors": "The adapter in one file",
  samples: "The sample pictures",
  evaluations: "Each evaluated row, with the answers to it",
  "report.json": "The resolved spec, the plan and the results",
  "data_report.json": "What was read, and what was held out",
  "contact_sheet.jpg": "The pictures, as they were cropped",
  "plan.json": "How steps were split to fit in memory",
  "metrics.jsonl": "A line for each step",
  "train.log": "The log of all attempts",
};

export function files(run) {
  const list = h("div");
  const drawList = redrawer(list, (found) => {
    if (!found) return waiting("Loading.");
    const text = "The log comes first, and the adapter once it has been trained and checked.";
    return found.length
      ? h(
          "ul.files",
          entries(found).map((entry) => row(run, entry)),
        )
      : empty("folder", "No files yet", text);
  });
  run.watch(["files"], () => drawList(run.files?.filter(({ path }) => !path.startsWith("job-"))));
  return h(".files-and-exports", card("Files", null, list), exportCards(run));
}

/** A folder is one entry. */
function entries(found) {
  const place = ({ name }) => Object.keys(ABOUT).indexOf(name) + 1 || Infinity;
  const listed = [...Map.groupBy(found, ({ path }) => path.split("/")[0])].map(([name, inside]) => ({
    name,
    isFolder: inside[0].path !== name,
    size: inside.reduce((sum, file) => sum + file.size_bytes, 0),
  }));
  return listed.sort((one, other) => place(one) - place(other));
}

function row(run, { name, isFolder, size }) {
  const file = isFolder ? `${name}.zip` : name;
  return h(
    "li",
    icon(isFolder ? "folder" : "file"),
    h("div", h("b", file), h("p.muted", ABOUT[name])),
    h("span.muted.unbroken", format.bytes(size)),
    button(`Download ${file}`, () => download(artifactPath(run.id, file)), { icon: "download", bare: true }),
  );
}
