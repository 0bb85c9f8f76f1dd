// Editors that choose among known values: one of them, several, or a project.

import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { choicesOf, described } from "../schema.js";

/**
 * A select whose options stand for any values. `show` takes the options as [value, text] and the value to
 * select, and leaves the list alone while neither changes, as it may be open.
 */
export function picker(change) {
  let [values, drawn] = [[], null];
  const control = h("select", { onchange: () => change(values[control.selectedIndex]) });
  function show(options, value) {
    values = options.map(([each]) => each);
    if (drawn !== (drawn = JSON.stringify(options)))
      fill(
        control,
        options.map(([, text]) => h("option", text)),
      );
    control.selectedIndex = Math.max(0, values.indexOf(value));
  }
  return { control, show };
}

export function choiceEditor({ kinds, initial, required }, change) {
  const { control, show } = picker(change);
  const first = [undefined, String(initial ?? (required ? "Choose one" : "Not set"))];
  const others = kinds.flatMap(choicesOf).filter((choice) => choice !== initial);
  const options = [first, ...others.map((choice) => [choice, String(choice)])];
  return { element: control, control, show: (value) => show(options, value) };
}

/** An editor of checkboxes, whose `show` takes the choices and those of them that are ticked. */
export function tickList(change) {
  const element = h(".ticks");
  let boxes, drawn, shown;
  function show(choices, ticked = []) {
    if (drawn !== (drawn = JSON.stringify(choices))) {
      const onchange = () => {
        const chosen = choices.filter((_, at) => boxes[at].checked);
        change(chosen.length ? chosen : undefined);
      };
      boxes = choices.map(() => h("input", { type: "checkbox", onchange }));
      fill(
        element,
        boxes.map((box, at) => h("label.check", box, String(choices[at]))),
      );
    }
    if (shown !== (shown = JSON.stringify([choices, ticked])))
      boxes.forEach((box, at) => (box.checked = ticked.includes(choices[at])));
  }
  return { element, show, wide: true };
}

export function ticksEditor({ kinds: [{ items }] }, change) {
  const [list, choices] = [tickList(change), described("", items).kinds.flatMap(choicesOf)];
  return { ...list, show: (value) => list.show(choices, value) };
}

export function projectEditor(_, change, resources) {
  const { control, show } = picker(change);
  const option = (project) => [
    project.id,
    `${format.projectName(project)} (${format.modelName(project.base_model)}, ${format.ago(project.created_at)})`,
  ];
  function showProject(id) {
    const { found, error } = id ? resources.project(id) : {};
    const known = resources.adapters.map(option);
    const unlisted = found ? option(found) : [id, error ? "A deleted project" : "Loading"];
    const extra = id && !known.some(([each]) => each === id) ? [unlisted] : [];
    show([[undefined, known.length ? "None" : "None has completed yet"], ...extra, ...known], id);
  }
  return { element: control, control, show: showProject, wide: true };
}
