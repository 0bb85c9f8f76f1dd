// A form field for a setting, picked by its schema. The service judges the values, and its errors name them.

import { h, uniqueId } from "../dom.js";
import * as format from "../format.js";
import { prose } from "../parts/blocks.js";

const choicesOf = (kind) =>
  kind.enum ?? ("const" in kind ? [kind.const] : kind.type === "boolean" ? [true, false] : null);

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

/** A control, how to read its text as a value and write a value as text, and a hint. */
function editorFor({ kinds, initial }) {
  const has = (...types) => kinds.some((kind) => types.includes(kind.type));
  const placeholder =
    initial == null || ["[]", "{}"].includes(JSON.stringify(initial)) ? "" : format.setting(initial);
  const area = () => h("textarea", { rows: 2, placeholder, spellcheck: "false" });
  if (kinds.every(choicesOf)) {
    const others = kinds.flatMap(choicesOf).filter((choice) => choice !== initial);
    const options = others.map((choice) => h("option", String(choice)));
    const control = h("select", h("option", { value: "" }, placeholder || "not set"), options);
    return { control, read: parsed, write: (value) => (value === initial ? "" : String(value)) };
  }
  if (kinds.some((kind) => kind.items?.type === "string")) {
    const read = (text) =>
      text
        .split("\n")
        .map((line) => line.trim())
        .filter(Boolean);
    return { control: area(), read, write: (value) => [value].flat().join("\n"), hint: "One to a line." };
  }
  if (has("array", "object"))
    return { control: area(), read: parsed, write: format.setting, hint: "As JSON." };
  if (kinds.some((kind) => kind.maxLength > 1024)) return { control: area(), read: String, write: String };
  const read = (text) => (has("integer", "number") && Number.isFinite(Number(text)) ? Number(text) : text);
  const control = h("input", {
    placeholder,
    spellcheck: "false",
    autocomplete: "off",
    autocapitalize: "off",
  });
  return { control, read, write: String };
}

/** `label` replaces the setting's own name. */
export function field(setting, draft, label) {
  if (setting.members) {
    const members = Object.values(setting.members).map((member) => field(member, draft));
    const about = h("p.hint", prose(setting.description));
    return h("details.members", h("summary", h("code", setting.name)), about, h(".fields", members));
  }
  const { control, read, write, hint = "" } = editorFor(setting);
  const [id, hintId] = [uniqueId(), uniqueId()];
  Object.assign(control, { id, name: setting.name });
  control.setAttribute("aria-describedby", hintId);
  control.onchange = () => draft.set(setting.name, control.value.trim() ? read(control.value) : undefined);
  const about = h("p.hint", { id: hintId }, prose(`${setting.description} ${hint}`));
  const element = h(".field", h("label", { for: id }, label ?? h("code", setting.name)), control, about);
  let shown = null;
  draft.watch(() => {
    const value = draft.get(setting.name);
    if (shown !== (shown = value === undefined ? "" : write(value))) control.value = shown;
    element.classList.toggle("changed", !label && value !== undefined);
  });
  return element;
}
