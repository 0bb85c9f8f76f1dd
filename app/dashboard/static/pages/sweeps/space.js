// Choosing a sweep's search space and its size. The service's schema says which settings can be varied.
//
// The choices are kept in the draft's `view.own`. Its `space` has, for each setting, a list or a range.

import { ApiError } from "../../api.js";
import { h, uniqueId } from "../../dom.js";
import { prose } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { picker } from "../../spec/editors/choices.js";
import { textBox, typed } from "../../spec/editors/text.js";
import { field, labelled } from "../../spec/fields.js";
import { described, settingsOf } from "../../spec/schema.js";

const OPTIONS = { trials: "Trials", max_parallel: "Trials at once" };
const SCALES = [
  [undefined, "Automatic"],
  [true, "Logarithmic"],
  [false, "Linear"],
];

const spaceOf = (draft) => draft.view.own?.space ?? {};
const isRange = (values) => !Array.isArray(values);
const setOwn = (draft, changes) => draft.update({}, { own: { ...draft.view.own, ...changes } });

/** `undefined` stops varying the setting. */
function vary(draft, name, values) {
  const entries = Object.entries({ ...spaceOf(draft), [name]: values });
  setOwn(draft, { space: Object.fromEntries(entries.filter(([, each]) => each)) });
}

/** The request's fields besides `spec`. A setting that is only half filled in is refused here, in the form's words. */
export function sweepOptions(draft) {
  for (const [name, values] of Object.entries(spaceOf(draft))) {
    const ends = isRange(values) && [values.low, values.high];
    if (ends ? ends.every((end) => typeof end === "number") : values.length) continue;
    const message = `\`${name}\` needs ${ends ? "a number at each end of its range" : "at least one value to try"}.`;
    throw new ApiError(422, { message, param: `space.${name}` });
  }
  return draft.view.own;
}

export function spaceEditor(draft, settings) {
  const sweep = settingsOf("SweepSpec");
  const [{ propertyNames, maxProperties, "x-ranges": ranges }] = sweep.space.kinds;
  const unvaried =
    "Choose the settings to vary. With none, the sweep tries learning rates from a tenth of the job's to ten times it.";
  const entries = draft.section(
    () => Object.keys(spaceOf(draft)),
    (...names) =>
      names.length
        ? names.map((name) => entry(draft, settings[name], ranges.includes(name), () => list.control.focus()))
        : h("p.muted", unvaried),
  );

  let chosen;
  const list = picker((name) => (chosen = name));
  list.control.ariaLabel = "A setting to vary";
  function add() {
    if (!chosen) return list.control.focus();
    vary(draft, chosen, []);
    entries.lastChild.querySelector(":scope > .slot :is(input, button)")?.focus();
  }
  const adding = h(".joined", list.control, button("Vary it", add, { icon: "plus" }));
  draft.watch(() => {
    const left = propertyNames.enum.filter((name) => !(name in spaceOf(draft)));
    if (!left.includes(chosen)) chosen = undefined;
    list.show([[undefined, "Choose a setting"], ...left.map((name) => [name, name])], chosen);
    adding.hidden = Object.keys(spaceOf(draft)).length >= maxProperties;
  });

  const options = Object.entries(OPTIONS).map(([name, label]) =>
    field(sweep[name], draft, {
      label,
      get: () => draft.view.own?.[name],
      set: (value) => setOwn(draft, { [name]: value }),
    }),
  );
  const onchange = () => setOwn(draft, { prune: box.checked });
  const box = h("input", {
    type: "checkbox",
    checked: draft.view.own?.prune ?? sweep.prune.initial,
    onchange,
  });
  const pruning = h(
    ".field",
    h("label.check", box, "Prune weak trials"),
    h("p.hint", sweep.prune.description),
  );
  return [entries, adding, h(".fields.sweep-size", options), pruning];
}

function entry(draft, setting, takesRange, onRemoved) {
  const { name } = setting;
  const values = () => spaceOf(draft)[name] ?? [];
  const set = (changed) => vary(draft, name, changed);
  function remove() {
    set(undefined);
    onRemoved();
  }
  const controls = draft.section(
    () => [isRange(values())],
    (asRange) => {
      if (asRange) return rangeFields(draft, name, values, set);
      const { element, show } = takesRange ? numbersField(setting, set) : valuesField(draft, setting, set);
      draft.watch(() => isRange(values()) || show(values().length ? values() : undefined));
      return element;
    },
  );
  return h(
    ".entry.boxed.varied",
    { "data-setting": `space.${name}`, role: "group", "aria-label": `Vary ${name}` },
    h(".row.apart", h("code", name), takesRange && listOrRange(values, set)),
    h("p.hint", prose(setting.description)),
    controls,
    button(`Stop varying ${name}`, remove, { icon: "close", bare: true, small: true }),
  );
}

/** Numbers that were typed are carried over from one to the other. */
function listOrRange(values, set) {
  const group = uniqueId();
  function choose(asRange) {
    const typed = isRange(values()) ? [values().low, values().high] : values();
    const numbers = typed.filter((value) => typeof value === "number").sort((one, other) => one - other);
    set(asRange ? { low: numbers[0], high: numbers.slice(1).at(-1) } : numbers);
  }
  const chip = (label, asRange) => {
    const checked = asRange === isRange(values());
    return h(
      "label",
      h("input", { type: "radio", name: group, checked, onchange: () => choose(asRange) }),
      label,
    );
  };
  return h(
    ".chips",
    { role: "radiogroup", "aria-label": "Kind of values" },
    chip("List", false),
    chip("Range", true),
  );
}

const captioned = (label, control) => h("label.field", h("span.label", label), control);

function numbersField({ initial }, set) {
  const read = (text) =>
    text
      .split(/[\s,;[\]]+/)
      .filter(Boolean)
      .map((word) => (Number.isFinite(Number(word)) ? Number(word) : word));
  const example = initial > 0 && [initial / 2, initial, initial * 2].join(", ");
  const box = textBox("input", { initial: example ? `Such as ${example}` : null });
  const { show } = typed(
    box,
    (found) => set(found ?? []),
    read,
    (found) => found.join(", "),
  );
  return { element: captioned("Values, separated by commas", box), show };
}

/** The editor that any list of such values gets: ticks for choices, and otherwise rows. */
function valuesField(draft, { name, kinds }, set) {
  const listed = described(`space.${name}`, { type: "array", items: { anyOf: kinds } });
  return labelled(listed, (found) => set(found ?? []), draft.resources, "Values");
}

function rangeFields(draft, name, values, set) {
  const setPart = (part) => (value) => set({ ...values(), [part]: value });
  const ends = Object.entries({ low: "From", high: "To" }).map(([part, label]) =>
    field(described(`space.${name}.${part}`, { type: "number" }), draft, {
      label,
      get: () => values()[part],
      set: setPart(part),
    }),
  );
  const scale = picker(setPart("log"));
  draft.watch(() => scale.show(SCALES, values().log));
  return h(".range", ends, captioned("Scale", scale.control));
}
