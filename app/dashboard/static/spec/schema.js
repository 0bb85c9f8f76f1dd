// The spec's settings, from the service's own OpenAPI description.

import { api } from "../api.js";

// A group runs from its first setting to the next group's, so a new setting needs no line here.
const GROUP_FROM = {
  dataset_path: "Data",
  base_model_config: "Images",
  name: "Queue",
  method: "Adapter",
  router_loss_weight: "Schedule",
  device: "Device and memory",
  eval_steps: "Evaluation and checkpoints",
};

let loaded;

/** By name: { name, group, description, initial, kinds, members }. `kinds` are the schemas that it may match. */
export async function specSettings() {
  if (loaded) return loaded;
  const { paths, components } = await api("/openapi.json");
  const resolved = (schema) => (schema.$ref ? components.schemas[schema.$ref.split("/").at(-1)] : schema);
  const kindsOf = (schema) =>
    schema.anyOf?.flatMap(kindsOf) ?? (schema.type === "null" ? [] : [resolved(schema)]);

  function described(model, prefix = "") {
    let group;
    const entries = Object.entries(model.properties).map(([name, schema]) => {
      const kinds = kindsOf(schema);
      group = GROUP_FROM[name] ?? group;
      const members = kinds[0].properties && described(kinds[0], `${name}.`);
      const description = (schema.description ?? "").replaceAll("\n", " ");
      return [
        name,
        { name: prefix + name, group, description, initial: schema.default ?? null, kinds, members },
      ];
    });
    return Object.fromEntries(entries);
  }

  const body = paths["/api/v1/projects"].post.requestBody.content["application/json"].schema;
  return (loaded = described(resolved(body)));
}

export const same = (one, other) => JSON.stringify(one ?? null) === JSON.stringify(other ?? null);

/** The settings of a project that are not at their default. */
export function chosenIn(project, settings) {
  const lean = (value) => JSON.parse(JSON.stringify(value, (_, inner) => inner ?? undefined));
  const chosen = Object.values(settings).filter(({ name, initial }) => !same(project[name], initial));
  return Object.fromEntries(chosen.map(({ name }) => [name, lean(project[name])]));
}
