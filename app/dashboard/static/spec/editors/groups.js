// Editors for a group of settings, and for a setting that may be one of several kinds of thing.

import { fill, h } from "../../dom.js";
import { prose } from "../../parts/blocks.js";
import { editorOf, labelled } from "../fields.js";
import { choicesOf, membersOf, plainText } from "../schema.js";
import { picker } from "./choices.js";

const MOST_UNFOLDED = 6;

/** The member whose one value tells a group from the others of its union, as [key, value]. */
const tagOf = ({ properties = {} }) =>
  Object.entries(properties)
    .map(([key, schema]) => [key, ...(choicesOf(schema) ?? [])])
    .find((found) => found.length === 2);

const applies = ({ onlyWith }, group) =>
  Object.entries(onlyWith).every(([key, values]) => values.includes(group?.[key]));

/** In a long group, what is optional and has to be typed is folded away. */
const isMinor = ({ required, refersTo, kinds, onlyWith }) =>
  !required &&
  !refersTo &&
  Object.values(onlyWith)[0]?.length !== 1 &&
  !kinds.every((kind) => choicesOf(kind) || ["integer", "number"].includes(kind.type));

/** A group that is optional is made only when it is unfolded, which also ends a schema that contains itself. */
export function groupEditor(setting, change, resources) {
  if (setting.required) return membersEditor(setting, change, resources);
  const summary = h("summary");
  const element = h("details.members", summary);
  let [inner, shown] = [null, []];

  function show(value, file) {
    shown = [value, file];
    const keys = Object.keys(value ?? {});
    summary.textContent = value ? keys.join(", ") || "On, with its defaults" : "Not set";
    if (!inner && (value || element.open))
      element.append((inner = membersEditor(setting, change, resources)).element);
    inner?.show(value, file);
  }
  element.addEventListener("toggle", () => show(...shown));
  element.addEventListener("reveal", () => {
    element.open = true;
    show(...shown);
  });
  return { element, show, wide: true };
}

function membersEditor({ name, kinds: [kind], required }, change, resources) {
  const [members, tag] = [membersOf(kind, name), tagOf(kind)];
  const fixed = tag ? { [tag[0]]: tag[1] } : {};
  // Such a group does something even when it is empty, as `early_stopping` does.
  const canBeEmpty = !required && Object.values(members).some(({ initial }) => initial);
  let current;

  function set(key, value) {
    const group = { ...fixed, ...current, [key]: value };
    const kept = Object.entries(group).filter(
      ([each, inner]) => inner !== undefined && (!members[each] || applies(members[each], group)),
    );
    change((current = kept.length || canBeEmpty ? Object.fromEntries(kept) : undefined));
  }

  const fields = Object.entries(members)
    .filter(([key]) => !(key in fixed))
    .sort(([, one], [, other]) => other.required - one.required)
    .map(([key, member]) => ({ key, member, ...labelled(member, (value) => set(key, value), resources) }));
  const minor = fields.length > MOST_UNFOLDED ? fields.filter(({ member }) => isMinor(member)) : [];
  const grid = (some) =>
    h(
      ".fields",
      some.map(({ element }) => element),
    );
  const more = minor.length > 0 && h("details", h("summary.muted", "More"), grid(minor));
  const switched = () => change((current = toggle.checked ? fixed : undefined));
  const toggle = canBeEmpty && h("input", { type: "checkbox", onchange: switched });
  const ownFile = fields.find(({ member }) => member.refersTo === "upload")?.key;
  let wasOn;

  function show(value, file) {
    if (more && !current && minor.some(({ key }) => value?.[key] !== undefined)) more.open = true;
    current = value;
    if (toggle && wasOn !== (wasOn = Boolean(value))) toggle.checked = wasOn;
    const own = ownFile ? value?.[ownFile] && { ...file, id: value[ownFile] } : file;
    for (const { key, member, element, show } of fields) {
      element.hidden = !applies(member, value);
      show(value?.[key] ?? undefined, own);
    }
  }
  const main = grid(fields.filter((each) => !minor.includes(each)));
  return {
    element: h(".stack", toggle && h("label.check", toggle, "Turn it on"), main, more),
    show,
    wide: true,
  };
}

const TYPE_NAMES = { array: "a list", object: "names and values", string: "text", boolean: "true or false" };

const titleOf = (kind) =>
  String(tagOf(kind)?.[1] ?? kind.const ?? kind.title ?? TYPE_NAMES[kind.type] ?? "a number");

function matches(kind, value) {
  const [tag, choices] = [tagOf(kind), choicesOf(kind)];
  if (tag) return value[tag[0]] === tag[1];
  if (choices) return choices.includes(value);
  if (kind.properties)
    return value.constructor === Object && Object.keys(value).every((key) => key in kind.properties);
  return kind.type.replace("integer", "number") === (Array.isArray(value) ? "array" : typeof value);
}

/** The value that choosing a kind gives before anything is typed. */
function startOf(kind) {
  const tag = tagOf(kind);
  return tag ? { [tag[0]]: tag[1] } : kind.const;
}

/** What one group's value has that another kind of group takes too, such as a grader's `reference`. */
function carriedOver(value, from, to) {
  const [old, members] = [membersOf(from ?? {}), membersOf(to)];
  const isShared = ([key]) => members[key]?.refersTo && members[key].refersTo === old[key]?.refersTo;
  return Object.fromEntries(Object.entries(value ?? {}).filter(isShared));
}

/** A select of the kinds, and below it the editor of the chosen one. */
export function unionEditor(setting, change, resources) {
  const { kinds, required, initial } = setting;
  const body = h(".nested");
  let chosen, inner, current;
  const list = picker((at) => {
    const kind = kinds[at];
    const kept = kind && tagOf(kind) && carriedOver(current, kinds[chosen], kind);
    open(at);
    change(kept ? { ...startOf(kind), ...kept } : kind && startOf(kind));
  });
  const unset = initial === null ? (required ? "Choose one" : "Not set") : "The default";
  const options = [[undefined, unset], ...kinds.map((kind, at) => [at, titleOf(kind)])];

  function open(at) {
    chosen = at;
    const kind = kinds[at];
    const part = { ...setting, kinds: [kind], required: true, initial: null };
    inner = kind && !("const" in kind) ? editorOf(part, change, resources) : null;
    if (inner?.control) inner.control.ariaLabel = `The value of ${setting.name}`;
    fill(body, kind?.description && h("p.hint", prose(plainText(kind.description))), inner?.element);
  }

  function show(value, file) {
    current = value;
    // A kind that has no value until one is typed stays chosen.
    const stays =
      chosen !== undefined && (value === undefined ? !startOf(kinds[chosen]) : matches(kinds[chosen], value));
    const found = value === undefined ? -1 : kinds.findIndex((kind) => matches(kind, value));
    if (!stays && (found >= 0 || chosen !== undefined)) open(found < 0 ? undefined : found);
    list.show(options, chosen);
    inner?.show(value, file);
  }
  return { element: h(".stacked", list.control, body), control: list.control, show, wide: true };
}
