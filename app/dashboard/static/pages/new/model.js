// Choosing the base model: a suggested one, a recent one, or any by name.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { field } from "../../spec/fields.js";

const SUGGESTED = {
  "HuggingFaceTB/SmolLM2-135M-Instruct": "Chat. Trains in minutes on a CPU.",
  "Qwen/Qwen2.5-1.5B-Instruct": "Chat. Abler, and best on a GPU.",
  "stable-diffusion-v1": "Pictures, at 512 pixels.",
  "stable-diffusion-xl": "Pictures, at 1,024. Needs a GPU.",
};

export function modelPicker(draft, settings, projects) {
  const recent = [...new Set(projects.map((project) => project.base_model))].filter(
    (model) => !Object.hasOwn(SUGGESTED, model),
  );
  const offered = [
    ...Object.entries(SUGGESTED),
    ...recent.slice(0, 2).map((model) => [model, "Used recently."]),
  ];
  const choices = offered.map(([model, about]) => {
    const radio = h("input", {
      type: "radio",
      name: "suggested",
      onchange: () => draft.set("base_model", model),
    });
    draft.watch(() => (radio.checked = draft.spec.base_model === model));
    const name = format.modelName(model).split("/").at(-1);
    return h("label.choice", { title: model }, radio, h("b.clipped", name), h("span.muted", about));
  });
  const description = "A Hugging Face id, or a folder in the server's data roots.";
  return [
    h(".choices", { role: "radiogroup", "aria-label": "Suggested models" }, choices),
    field({ ...settings.base_model, description }, draft, "Base model"),
  ];
}
