// Writing a spec: for a new project, a clone of one, or a change to one that is not running.

import { api, projectPath } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { card, heading, prose } from "../../parts/blocks.js";
import { button, toast } from "../../parts/buttons.js";
import { snippet } from "../../parts/snippet.js";
import { tabs } from "../../parts/tabs.js";
import { asCurl, asYaml } from "../../spec/as_text.js";
import { chosenIn, same, specSettings } from "../../spec/schema.js";
import { datasetPicker } from "./dataset.js";
import { Draft } from "./draft.js";
import { fitCard } from "./fit.js";
import { modelPicker } from "./model.js";
import { problem } from "./problems.js";
import { reportCard } from "./report.js";
import { settingsForm } from "./settings.js";

const MODES = {
  new: { method: "POST", path: () => "projects", about: "Nothing runs until you start it." },
  clone: {
    method: "POST",
    path: (id) => projectPath(id, "clone"),
    about: "A new run from step 0, with whatever you change.",
  },
  edit: {
    method: "PATCH",
    path: projectPath,
    about: "It goes on from its checkpoint, unless a change alters what is learnt.",
  },
};

/** `#/new?clone=ID&set=JSON` opens a clone with changed settings, and `#/new?dataset=ID` an earlier upload. */
export default async function newProject({ parts, query, signal }) {
  const [id, mode = "new"] = query.has("clone") ? [query.get("clone"), "clone"] : parts;
  const [settings, uploads, recent, original] = await Promise.all([
    specSettings(),
    api("datasets?limit=30", { signal }),
    api("projects?limit=20", { signal }),
    id && api(projectPath(id), { signal }),
  ]);
  const before = original ? chosenIn(original, settings) : {};
  const draft = new Draft(before);
  if (mode === "clone") draft.set("name", `${format.projectName(original).slice(0, 1000)} (copy)`);
  if (query.has("dataset")) draft.set("dataset_id", query.get("dataset"));
  for (const [name, value] of Object.entries(JSON.parse(query.get("set") ?? "{}")))
    draft.set(name, value ?? undefined);

  function request() {
    const changed = Object.keys({ ...before, ...draft.spec }).filter(
      (name) => !same(before[name], draft.spec[name]),
    );
    const body = Object.fromEntries(changed.map((name) => [name, draft.spec[name] ?? null]));
    return { method: MODES[mode].method, path: MODES[mode].path(id), body };
  }

  const step = (number, title, ...content) => card([h("span.step", number), title], null, content);
  const choices = [
    step(1, "Data", datasetPicker(draft, uploads.data, signal)),
    step(2, "Model", modelPicker(draft, settings, recent.data)),
    step(3, "Settings", settingsForm(draft, settings)),
  ];
  const checks = [reportCard(draft, settings, signal), fitCard(draft, signal), requestCard(draft, request)];
  return [
    heading(
      original ? `${format.capital(mode)} ${format.projectName(original)}` : "New project",
      MODES[mode].about,
    ),
    h(".columns", h(".stack", choices), h(".stack.checks", checks)),
    startBar(draft, request),
  ];
}

function requestCard(draft, request) {
  const [curl, yaml] = [h("pre"), h("pre")];
  draft.watch(() => {
    curl.textContent = asCurl(request());
    yaml.textContent = asYaml(draft.spec) || "# Nothing is chosen yet.";
  });
  const use = h("p.hint", prose("Save it as `job.yaml`, and run `loraworks submit job.yaml`."));
  const panels = {
    curl: ["curl", () => snippet(curl)],
    yaml: ["YAML", () => h(".stack", snippet(yaml), use)],
  };
  return card("The same, from a terminal", null, tabs(panels));
}

function startBar(draft, request) {
  const [refused, summary] = [h(".slot"), h("p.muted.clipped")];
  let once;

  async function submit(start) {
    const { path, ...options } = request();
    try {
      const { id } = await api(path, { ...options, headers: { "Idempotency-Key": once } });
      if (start)
        await api(projectPath(id, "start"), { method: "POST" }).catch((error) => toast(error.message, "bad"));
      location.hash = `/projects/${id}`;
    } catch (error) {
      fill(refused, problem(error));
    }
  }

  const buttons = [
    button("Save for later", () => submit(false)),
    button("Start training", () => submit(true), { icon: "play", primary: true }),
  ];
  draft.watch(() => {
    once = crypto.getRandomValues(new Uint32Array(4)).join("-"); // so that a second try makes no second project
    // Not `disabled`, so that a press still ends the typing that would enable it.
    for (const each of buttons) each.ariaDisabled = Boolean(draft.lack);
    summary.textContent = draft.lack
      ? `${draft.lack} to start.`
      : [draft.spec.name, format.modelName(draft.spec.base_model)].filter(Boolean).join(" · ");
    fill(refused);
  });
  return h(".card.start-bar", refused, h(".row.apart", summary, h(".row", buttons)));
}
