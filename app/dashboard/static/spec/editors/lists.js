// Editors for several values of one schema: a list, a mapping of names to values, or a fixed number of them.

import { fill, h } from "../../dom.js";
import { button } from "../../parts/buttons.js";
import { editorOf } from "../fields.js";
import { described, same } from "../schema.js";
import { isLongText, readName, textBox, typed, writeName } from "./text.js";

/**
 * Rows that can be added and removed. Each is a { key, value }, and counts only once it is filled in.
 * `toRows` and `fromRows` convert the setting's value. With `keyed`, a row has a box for its key.
 */
function rowsEditor({ name }, schema, change, resources, { toRows, fromRows, keyed }) {
  const [list, short] = [h(".entries"), name.split(".").at(-1)];
  let rows, value, file;

  function commit() {
    const filled = rows.filter((row) => row.value !== undefined && (!keyed || row.key));
    change((value = filled.length ? fromRows(filled) : undefined));
  }

  function build(row, at) {
    const title = `${short} ${at + 1}`;
    const setter = (part) => (entered) => {
      row[part] = entered;
      commit();
    };
    const key = keyed && typed(textBox("input", {}), setter("key"), readName, writeName);
    if (key) Object.assign(key.control, { placeholder: "Name", ariaLabel: `The name of ${title}` });
    const path = `${name}.${row.key ?? at}`;
    const editor = editorOf(described(path, schema, true), setter("value"), resources);
    if (editor.control) editor.control.ariaLabel = title;
    const remove = () => {
      rows = rows.filter((each) => each !== row);
      draw();
      commit();
      add.focus();
    };
    const boxed = !editor.element.matches("input, textarea, select");
    row.element = h(
      boxed ? ".entry.boxed" : ".entry",
      { "data-setting": path, ...(boxed && { role: "group", "aria-label": title }) },
      key?.element,
      editor.element,
      button(`Remove ${title}`, remove, { icon: "close", bare: true, small: true }),
    );
    row.show = () => [key && key.show(row.key), editor.show(row.value, file)];
    row.show();
    return row.element;
  }

  const draw = () => fill(list, rows.map(build));

  function append() {
    rows.push({});
    list.append(build(rows.at(-1), rows.length - 1));
    [...list.lastChild.querySelectorAll("input, select, textarea")]
      .find((each) => each.checkVisibility())
      ?.focus();
  }

  function show(given, inFile) {
    file = inFile;
    if (rows && same(value, given)) return rows.forEach((row) => row.show());
    rows = toRows((value = given) ?? []);
    if (!rows.length && !keyed && described("", schema).kinds.every(isLongText)) rows.push({}); // ready to type in
    draw();
  }

  const add = button("Add", append, { icon: "plus", small: true, "aria-label": `Add to ${short}` });
  return { element: h(".stacked", list, h("div", add)), show, wide: true };
}

export const listEditor = (setting, change, resources) =>
  rowsEditor(setting, setting.kinds[0].items ?? {}, change, resources, {
    toRows: (values) => [values].flat().map((value) => ({ value })),
    fromRows: (rows) => rows.map(({ value }) => value),
  });

export function mappingEditor(setting, change, resources) {
  const [{ additionalProperties: values, patternProperties: byPattern = {} }] = setting.kinds;
  const schema = [values, ...Object.values(byPattern)].find((each) => each instanceof Object) ?? {};
  return rowsEditor(setting, schema, change, resources, {
    toRows: (mapping) => Object.entries(mapping).map(([key, value]) => ({ key, value })),
    fromRows: (rows) => Object.fromEntries(rows.map(({ key, value }) => [key, value])),
    keyed: true,
  });
}

/** A place that is left empty keeps its default. */
export function tupleEditor({ name, kinds: [{ prefixItems }], initial }, change, resources) {
  let current = [];
  const editors = prefixItems.map((schema, at) => {
    const set = (value) => {
      current = prefixItems.map((_, each) => (each === at ? value : current[each]) ?? initial?.[each]);
      change(same(current, initial ?? prefixItems.map(() => null)) ? undefined : current);
    };
    const editor = editorOf(
      { ...described(`${name}.${at}`, schema), initial: initial?.[at] ?? null },
      set,
      resources,
    );
    if (editor.control) editor.control.ariaLabel = `${name} ${at + 1}`;
    return editor;
  });
  function show(value = [], file) {
    current = value;
    editors.forEach((editor, at) => editor.show(value[at] ?? undefined, file));
  }
  return {
    element: h(
      ".joined",
      editors.map(({ element }) => element),
    ),
    show,
  };
}
