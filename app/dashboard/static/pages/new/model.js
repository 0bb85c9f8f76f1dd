// Choosing the base model: one that suits the goal and the pool, a recent one, or any by name.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { field } from "../../spec/fields.js";
import { chosenIn } from "../../spec/schema.js";
import { goalIn, GOALS, modelListOf } from "./goals.js";
import { isSuggested, modelsFor, teachersFor, withModel } from "./models.js";
import { radioCards } from "./radio_cards.js";

const DEVICE_NAMES = { cuda: "a GPU", mps: "an Apple GPU", cpu: "a CPU" };

/** `projects` are the caller's latest, and `devices` the pool's kinds and sizes, the largest first. */
export function modelPicker(draft, settings, projects, devices) {
  const goalOf = (name) => GOALS[name] ?? GOALS.answer;

  function suggestions(list) {
    const alike = projects.filter((project) => goalOf(goalIn(chosenIn(project, settings))).models === list);
    const recent = [...new Set(alike.map((project) => project.base_model))].filter((id) => !isSuggested(id));
    const fitting = modelsFor(list, devices);
    const offered = [...fitting, ...recent.slice(0, 2).map((id) => ({ id, about: "Used recently." }))];
    return [
      h("p.muted", aboutPool(devices, fitting.length > 0)),
      modelCards(draft, "Suggested models", "base_model", offered, (id) => withModel(draft.spec, id)),
    ];
  }

  const teachers = ({ spec, view }) =>
    GOALS[view.goal]?.modelFields?.teacher_model
      ? teachersFor(spec.base_model, GOALS[view.goal], devices)
      : [];

  // An adapter goes on only with the model that it was trained on.
  function continueFrom(id) {
    const project = id && draft.resources.project(id).found;
    draft.update({ initial_project: id, ...(project && { base_model: project.base_model }) });
  }

  const description = "A Hugging Face id, or a folder in the server's data roots.";
  const earlier = {
    ...settings.initial_project,
    description: "Go on training a completed project's adapter.",
  };
  return [
    draft.section(() => [modelListOf(goalOf(draft.view.goal), draft.preview)], suggestions),
    field({ ...settings.base_model, description }, draft, { label: "Base model" }),
    draft.section(
      () => [GOALS[draft.view.goal]?.modelFields ?? {}],
      (labels) => Object.entries(labels).map(([name, label]) => field(settings[name], draft, { label })),
    ),
    draft.section(
      () => [teachers(draft)],
      (offered) => modelCards(draft, "Suggested teachers", "teacher_model", offered),
    ),
    (draft.resources.adapters.length > 0 || draft.spec.initial_project) &&
      field(earlier, draft, { label: "Continue from", set: continueFrom }),
  ];
}

function modelCards(draft, label, setting, models, changes = (id) => ({ [setting]: id })) {
  const cards = models.map(({ id, about }) => ({ value: id, title: id.split("/").findLast(Boolean), about }));
  const choose = (id) => draft.update(changes(id));
  return cards.length > 0 && radioCards(draft, label, cards, () => draft.spec[setting], choose);
}

function aboutPool(devices, someFit) {
  const best = devices.find(({ kind }) => kind !== "cpu") ?? devices[0];
  if (!best) return "No worker is running, so it is not known which of these will fit.";
  const device = `${DEVICE_NAMES[best.kind] ?? best.kind} with ${format.bytes(best.memory_bytes)}`;
  return `${someFit ? "These suit" : "None of the usual models suits"} the pool's best device, ${device}.`;
}
