// Editors for what is typed: a number, a name, a long text, or a list of names.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { described } from "../schema.js";

export const isLongText = (kind) => kind.maxLength > 1024;

export function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

// Spaces around a name are dropped, as they come from pasting. A name that really has them, or a line break,
// is written in quotes.
const needsQuotes = (name) => name !== name.trim() || /[\r\n]/.test(name);
export const writeName = (name) => (needsQuotes(name) ? JSON.stringify(name) : name);

export function readName(text) {
  const inside = parsed(text.trim());
  return typeof inside === "string" && needsQuotes(inside) ? inside : text.trim();
}

export function textBox(tag, { initial }) {
  const placeholder = initial == null || initial.length === 0 ? "" : format.setting(initial);
  const plain = { spellcheck: "false", autocomplete: "off", autocapitalize: "off" };
  return h(tag, { placeholder, ...plain, ...(tag === "textarea" && { rows: 1 }) });
}

/** An editor made of one control, and of how to read its text as a value and write a value as text. */
export function typed(control, change, read, write) {
  let shown = "";
  control.onchange = () => {
    shown = null; // so that the text is written again as it was understood
    change(control.value.trim() ? read(control.value) : undefined);
  };
  function show(value) {
    if (shown !== (shown = value === undefined ? "" : write(value))) control.value = shown;
  }
  return { element: control, control, show, wide: control.matches("textarea") };
}

export function textEditor(setting, change) {
  const { kinds } = setting;
  if (kinds.some(isLongText)) return typed(textBox("textarea", setting), change, String, String);
  const box = textBox("input", setting);
  if (kinds.some((kind) => !kind.type && !kind.enum)) {
    // Any value will do, so `false` and `3` are not text unless they are in quotes.
    const write = (value) =>
      parsed(value) === value && typeof value === "string" ? value : JSON.stringify(value);
    return typed(box, change, (text) => parsed(text.trim()), write);
  }
  const takes = (...types) => kinds.some((kind) => types.includes(kind.type));
  function read(text) {
    if (takes("integer", "number") && Number.isFinite(Number(text))) return Number(text);
    return takes("boolean") && typeof parsed(text) === "boolean" ? parsed(text) : readName(text);
  }
  return typed(box, change, read, (value) => writeName(String(value)));
}

/** For what users already have as JSON, and paste. The service refuses any other text by name. */
export const jsonEditor = (setting, change) =>
  typed(textBox("textarea", setting), change, parsed, (value) =>
    typeof value === "string" ? value : JSON.stringify(value, null, 2),
  );

/** Names, one to a line. A list in brackets, as the docs write one, is understood too. */
export function linesEditor(setting, change) {
  const item = described("", setting.kinds.find((kind) => kind.items).items);
  // Other names may hold commas and brackets themselves, as the token `[SEP]` does.
  const areWords = item.refersTo === "module" || item.kinds.every((kind) => kind.pattern);
  function read(text) {
    const inside = /^\[([^[\]]*,[^[\]]*)\]$/.exec(text.trim())?.[1];
    const listed = areWords ? text.split(/[\s,[\]]+/) : inside?.split(",");
    const names = listed?.map((name) => name.trim().replace(/^(["'])(.*)\1$/, "$2")) ?? text.split("\n");
    const found = names.map(readName).filter(Boolean);
    return found.length ? found : undefined;
  }
  const write = (value) => [value].flat().map(String).map(writeName).join("\n");
  return { ...typed(textBox("textarea", setting), change, read, write), hint: "One to a line." };
}
