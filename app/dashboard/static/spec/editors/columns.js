// Editors that choose among a file's columns. Where those are not known, a name can be typed.

import { h } from "../../dom.js";
import { columnTitle } from "../../parts/preview.js";
import { picker, tickList } from "./choices.js";
import { linesEditor, readName, textBox, typed, writeName } from "./text.js";

const OTHER = Symbol("typed");

const namesIn = (file, resources) =>
  (file && resources.preview(file).found?.columns.map(({ name }) => name)) ?? [];

// Digits alone are a name, as a column may be called 2023. A position has a # before it.
const read = (text) => (/^#\d+$/.test(text.trim()) ? Number(text.trim().slice(1)) : readName(text));
const write = (value) => (typeof value === "number" ? `#${value}` : writeName(value));

export function columnEditor(setting, change, resources) {
  const box = typed(textBox("input", setting), change, read, write);
  box.control.placeholder ||= "A name, or #2 for a position";
  const list = picker((choice) => {
    isTyping = choice === OTHER;
    if (!isTyping) return change(choice);
    show(...shown);
    box.control.focus();
  });
  const unset =
    setting.initial === null ? "Not set" : `${setting.initial} (${setting.initialIs ?? "default"})`;
  let [isTyping, shown] = [false, []];

  function show(value, file) {
    isTyping &&= value === shown[0];
    shown = [value, file];
    const names = namesIn(file, resources);
    const isOther = isTyping || (value !== undefined && !names.includes(value));
    const options = [[undefined, unset], ...names.map((name) => [name, columnTitle(name)])];
    list.show([...options, [OTHER, "Type a name, a path or a template"]], isOther ? OTHER : value);
    box.show(value);
    list.control.hidden = !names.length;
    box.control.hidden = names.length > 0 && !isOther;
    // The field's label belongs to the first control that is shown.
    const [first, second] = names.length ? [list.control, box.control] : [box.control, list.control];
    if (second.id) [first.id, second.id] = [second.id, ""];
    box.control.ariaLabel = names.length ? `Type ${setting.name}` : null;
  }
  return { element: h(".stacked", list.control, box.control), control: list.control, show };
}

/** A grader's text, with a list from which a column or the model's answer is put in at the cursor. */
export function templateEditor(setting, change, resources) {
  const box = typed(textBox("textarea", setting), change, String, String);
  const list = picker((variable) => {
    const { control } = box;
    control.setRangeText(`{{${variable}}}`, control.selectionStart, control.selectionEnd, "end");
    list.control.selectedIndex = 0;
    control.dispatchEvent(new Event("change"));
    control.focus();
  });
  list.control.ariaLabel = `Insert into ${setting.name.split(".").at(-1)}`;
  function show(value, file) {
    const columns = namesIn(file, resources).map((name) => [`item.${name}`, columnTitle(name)]);
    list.show([[undefined, "Insert…"], ...columns, ["sample.output_text", "The model's answer"]]);
    box.show(value);
  }
  return { ...box, element: h(".template", box.control, list.control), show };
}

export function columnsEditor(setting, change, resources) {
  const [boxes, lines] = [tickList(change), linesEditor(setting, change)];
  lines.control.ariaLabel = `Type ${setting.name}, one to a line`;
  const typing = h("details", h("summary.muted", "Type their names"), lines.element);
  function show(value = [], file) {
    const names = namesIn(file, resources).map(String);
    boxes.show([...new Set([...names, ...value])], value);
    lines.show(value);
  }
  return { element: h(".stacked", boxes.element, typing), show, wide: true };
}
