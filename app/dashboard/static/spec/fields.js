// A form field for a setting, picked by its schema. The service judges the values, and its errors name them.
//
// An editor is a function of (setting, change, resources). It calls `change` with each new value, or with
// `undefined` for the default, and returns:
//   element              what is shown
//   show(value, file)    shows a value. `file` says which upload the setting's columns are in.
//   control, hint, wide  the element to label, a sentence to add, and whether it needs a whole row

import { h, uniqueId } from "../dom.js";
import { prose } from "../parts/blocks.js";
import { choiceEditor, projectEditor, ticksEditor } from "./editors/choices.js";
import { columnEditor, columnsEditor, templateEditor } from "./editors/columns.js";
import { groupEditor, unionEditor } from "./editors/groups.js";
import { listEditor, mappingEditor, tupleEditor } from "./editors/lists.js";
import { isLongText, jsonEditor, linesEditor, textEditor } from "./editors/text.js";
import { uploadEditor } from "./editors/upload.js";
import { choicesOf, described } from "./schema.js";

const BY_REFERENCE = {
  upload: uploadEditor,
  project: projectEditor,
  column: columnEditor,
  template: templateEditor,
  json_schema: jsonEditor,
};

const isShortText = (kind) => kind.type === "string" && !isLongText(kind);

export function editorOf(setting, change, resources) {
  return editorFor(setting)(setting, change, resources);
}

function editorFor({ kinds, refersTo }) {
  if (refersTo in BY_REFERENCE) return BY_REFERENCE[refersTo];
  if (kinds.every(choicesOf)) return choiceEditor;
  const [nested, ...others] = kinds.filter((kind) => ["array", "object"].includes(kind.type));
  if (!nested) return textEditor;
  const item = nested.items && described("", nested.items);
  const isNames = item?.kinds.every(isShortText) && !item.refersTo?.match(/upload|project/);
  // A word such as `all-linear`, in place of a list of names, can be typed as the only name.
  if (others.length || (kinds.length > 1 && !isNames)) return unionEditor;
  if (nested.properties) return groupEditor;
  if (nested.type === "object") return mappingEditor;
  if (nested.prefixItems) return tupleEditor;
  if (item?.kinds.every(choicesOf)) return ticksEditor;
  if (item?.refersTo === "column") return columnsEditor;
  return isNames ? linesEditor : listEditor;
}

/** An editor with its label and its hint. Without a `label`, it goes by the last part of the setting's name. */
export function labelled(setting, change, resources, label) {
  const { element: body, show, control, hint = "", wide } = editorOf(setting, change, resources);
  const [id, hintId] = [uniqueId(), uniqueId()];
  const key = setting.name.split(".").at(-1);
  const title = label ?? (key === "id" && setting.refersTo === "upload" ? "File" : h("code", key));
  const description = setting.description.replace(/^The id of a/, "A"); // no id is typed or shown here
  const about = h("p.hint", { id: hintId }, prose(`${description} ${hint}`.trim()));
  const attributes = { "data-setting": setting.name };
  if (control) {
    control.id = id;
    control.setAttribute("aria-describedby", hintId);
  } else Object.assign(attributes, { role: "group", "aria-labelledby": id, "aria-describedby": hintId });
  const content = control
    ? [h("label", { for: id }, title), body, about]
    : [h(".label", { id }, title), about, body];
  return { element: h(wide ? ".field.wide" : ".field", attributes, content), show };
}

/** A field that edits a draft's setting. `get` and `set` replace the way in which it does that. */
export function field(setting, draft, { label, get, set } = {}) {
  get ??= () => draft.get(setting.name);
  set ??= (value) => draft.set(setting.name, value);
  const { element, show } = labelled(setting, set, draft.resources, label);
  draft.watch(() => {
    show(get(), draft.file);
    element.classList.toggle("changed", !label && get() !== undefined);
  });
  return element;
}
