// The spec's settings, from the service's own OpenAPI description.

import { api } from "../api.js";

// A group runs from its first setting to the next group's, so a new setting needs no line here.
const GROUP_FROM = {
  dataset_path: "Data",
  base_model_config: "Images",
  name: "Queue",
  base_model: "Model and adapter",
  router_loss_weight: "Loss",
  batch_size: "Schedule",
  device: "Device and memory",
  eval_steps: "Evaluation and checkpoints",
};

let schemas, loaded;

/** The schemas that a value may match, with references followed and unions taken apart. */
function kindsOf(schema) {
  if (schema.$ref) return kindsOf(schemas[schema.$ref.split("/").at(-1)]);
  return (schema.anyOf ?? schema.oneOf)?.flatMap(kindsOf) ?? (schema.type === "null" ? [] : [schema]);
}

/** A description as one line, without its links, which lead into the docs. */
export const plainText = (description = "") =>
  description
    .replaceAll("\n", " ")
    .replace(/ See \[[^\]]+\]\([^)]+\)\./g, "")
    .replace(/\[([^\]]+)\]\([^)]+\)/g, "$1");

/**
 * A setting, or a part of one. `name` is its path, such as `heads.0.column`. Its own parts are described only
 * when they are asked for, since a schema may contain itself.
 */
export function described(name, schema, required = false) {
  const kinds = kindsOf(schema);
  return {
    name,
    kinds,
    required,
    description: plainText(schema.description),
    initial: schema.default ?? null,
    refersTo: kinds.map((kind) => kind["x-refers-to"]).find(Boolean),
    onlyWith: schema["x-only-with"] ?? {},
  };
}

/** The settings of an object's schema, by key. */
export const membersOf = ({ properties = {}, required = [] }, prefix) =>
  Object.fromEntries(
    Object.entries(properties).map(([key, schema]) => [
      key,
      described(prefix ? `${prefix}.${key}` : key, schema, required.includes(key)),
    ]),
  );

/** The setting at a path such as `heads.0.column`. */
export function settingAt(settings, path) {
  const [top, ...steps] = path.split(".");
  return steps.reduce(({ name, kinds }, step) => {
    const inside = kinds.map((kind) => kind.properties?.[step] ?? kind.items).find(Boolean);
    return described(`${name}.${step}`, inside);
  }, settings[top]);
}

/** The values that a schema allows, if it lists them. */
export const choicesOf = (kind) =>
  kind.enum ?? ("const" in kind ? [kind.const] : kind.type === "boolean" ? [true, false] : null);

/** The names, descriptions and choices of everything inside a setting. */
export function wordsInside({ kinds }, seen = new Set()) {
  return kinds.flatMap((kind) => {
    if (seen.has(kind)) return [];
    seen.add(kind);
    const unnamed = [kind.items, kind.additionalProperties].filter((schema) => schema instanceof Object);
    const parts = [...Object.values(membersOf(kind)), ...unnamed.map((schema) => described("", schema))];
    return [...(kind.enum ?? []), ...parts.flatMap((p) => [p.name, p.description, ...wordsInside(p, seen)])];
  });
}

/** The spec's settings by name, as `described` gives them, each with the title of its `group`. */
export async function specSettings() {
  if (loaded) return loaded;
  const { paths, components } = await api("/openapi.json");
  schemas = components.schemas;
  const [spec] = kindsOf(paths["/api/v1/projects"].post.requestBody.content["application/json"].schema);
  const settings = membersOf(spec);
  let group;
  for (const setting of Object.values(settings)) setting.group = group = GROUP_FROM[setting.name] ?? group;
  return (loaded = settings);
}

/** The settings of another schema of the API, such as `SweepSpec`. Call it after `specSettings`. */
export const settingsOf = (name) => membersOf(schemas[name]);

export const same = (one, other) => JSON.stringify(one ?? null) === JSON.stringify(other ?? null);

/** The settings of a project that are not at their default. */
export function chosenIn(project, settings) {
  const lean = (value) => JSON.parse(JSON.stringify(value, (_, inner) => inner ?? undefined));
  const chosen = Object.values(settings).filter(
    ({ name, initial }) => project[name] != null && !same(project[name], initial),
  );
  return Object.fromEntries(chosen.map(({ name }) => [name, lean(project[name])]));
}
