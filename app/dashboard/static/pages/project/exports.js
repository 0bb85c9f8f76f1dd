// Turning a project's result into a whole model: merged for transformers, or as GGUF for llama.cpp and Ollama.

import { api } from "../../api.js";
import { fill, h, redrawer } from "../../dom.js";
import { card, prose } from "../../parts/blocks.js";
import { isUnderWay } from "../../parts/status.js";
import { jobForm, labelled } from "../../parts/job_form.js";
import { jobList } from "./jobs.js";

const ABOUT_QUANTIZATION = {
  f16: "no loss to speak of",
  q8_0: "half the size of f16",
  q4_0: "smallest, and may forget some of its tuning",
};

export function exportCards(run) {
  const element = h(".slot");
  const draw = redrawer(element, (merges, exports) => [exports && ggufCard(run), merges && mergeCard(run)]);
  run.watch(["project", "files"], () => {
    const completed = run.project.status === "completed";
    draw(completed && run.has("adapter"), completed && Boolean(run.documents.report?.writes_text));
  });
  return element;
}

function mergeCard(run) {
  const isMerge = ({ kind }) => kind === "merge";
  const form = jobForm("Merge", [], () => run.startJob("merges"));
  run.watch(["files"], () => {
    form.hidden = run.jobs.some((job) => isMerge(job) && (isUnderWay(job) || job.status === "completed"));
  });
  const text = "Merge the adapter into its base, for tools that take no adapter.";
  return card("A whole model", null, h("p.muted", text), form, jobList(run, isMerge));
}

function ggufCard(run) {
  const choice = h("select", h("option", { value: "" }, "The default"));
  api("/openapi.json", { signal: run.signal }).then(
    ({ components }) => {
      const { enum: names, default: usual } = components.schemas.ExportRequest.properties.quantization;
      const option = (name) => {
        const about = name.includes("_k") ? "needs llama-quantize" : ABOUT_QUANTIZATION[name];
        return h("option", { value: name, selected: name === usual }, name, about && `: ${about}`);
      };
      fill(choice, names.map(option));
    },
    () => {}, // the default can still be exported
  );
  const start = () => run.startJob("exports", { quantization: choice.value || undefined });
  const text =
    "Export a GGUF file. For Ollama, unzip the download and run `ollama create NAME --file gguf/Modelfile`.";
  return card(
    "For llama.cpp and Ollama",
    null,
    h("p.muted", prose(text)),
    jobForm("Export", [labelled("Quantisation", choice)], start),
    jobList(run, ({ kind }) => kind === "export"),
  );
}
