// Writing a project's spec: for a new one, a clone of one, or a change to one that is not running.

import { addressOf, api, projectPath, storedKey } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { card, heading, prose } from "../../parts/blocks.js";
import { button, link, toast } from "../../parts/buttons.js";
import { snippet } from "../../parts/snippet.js";
import { empty, notice } from "../../parts/states.js";
import { tabs } from "../../parts/tabs.js";
import { asCurl, asYaml, quoted } from "../../spec/as_text.js";
import { chosenIn, same, specSettings } from "../../spec/schema.js";
import { openForm } from "./form.js";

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
const EDITABLE = ["created", "paused", "failed", "cancelled"];

/** `#/new?clone=ID&set=JSON` opens a clone with changed settings, and `#/new?dataset=ID` an earlier upload. */
export default async function newProject({ parts, query, signal }) {
  const [id, mode = "new"] = query.has("clone") ? [query.get("clone"), "clone"] : parts;
  const [settings, original] = await Promise.all([specSettings(), id && api(projectPath(id), { signal })]);
  if (mode === "edit" && !EDITABLE.includes(original.status)) return notEditable(original);
  const before = original ? chosenIn(original, settings) : {};
  const renamed = mode === "clone" && { name: `${format.projectName(original).slice(0, 1000)} (copy)` };
  const { draft, layout, actionBar } = await openForm({ ...before, ...renamed }, query, signal);

  const changed = () =>
    Object.keys({ ...before, ...draft.spec }).filter((name) => !same(before[name], draft.spec[name]));

  function request() {
    const body = Object.fromEntries(changed().map((name) => [name, draft.spec[name] ?? null]));
    return { method: MODES[mode].method, path: MODES[mode].path(id), body };
  }

  async function send(once, start) {
    const { path, ...options } = request();
    const { id } = await api(path, { ...options, headers: { "Idempotency-Key": once } });
    if (start)
      await api(projectPath(id, "start"), { method: "POST" }).catch((error) => toast(error.message, "bad"));
    return `/projects/${id}`;
  }

  // A link's changes may be to settings that are folded away, so they are spelt out.
  const value = (spec, name) => `\`${format.setting(spec[name] ?? settings[name].initial ?? "not set")}\``;
  const linked = () => (original && query.has("set") ? changed().filter((name) => name !== "name") : []);
  const differences = draft.section(
    () =>
      linked().map((name) => `\`${name}\` is ${value(draft.spec, name)} instead of ${value(before, name)}.`),
    (...lines) => lines.length > 0 && notice("info", lines.join("\n")),
  );
  const title = original ? `${format.capital(mode)} ${format.projectName(original)}` : "New project";
  return [
    heading(title, MODES[mode].about),
    differences,
    layout({ steps: mode !== "edit" && sweepOffer(draft), checks: requestCard(draft, request) }),
    actionBar([
      { label: "Save for later", send: (once) => send(once, false) },
      { label: "Start training", send: (once) => send(once, true), icon: "play", primary: true },
    ]),
  ];
}

function sweepOffer(draft) {
  const open = () =>
    (location.hash = `/sweeps/new?${new URLSearchParams({ spec: JSON.stringify(draft.spec) })}`);
  return h(
    ".card.offer",
    h("p.muted", "Not sure of a setting? A sweep tries several values, and names the best."),
    button("Set up a sweep", open, { icon: "sliders", small: true }),
  );
}

function notEditable(project) {
  const text = `${format.projectName(project)} is ${project.status}. A clone starts a new run with any changes.`;
  const actions = [
    link("Open the project", `#/projects/${project.id}`),
    link("Clone it", `#/projects/${project.id}/clone`, { icon: "copy", primary: true }),
  ];
  return h(".card", empty("edit", "This project cannot be edited now", text, ...actions));
}

function requestCard(draft, request) {
  const [curl, yaml] = [h("pre"), h("pre")];
  draft.watch(() => {
    curl.textContent = asCurl(request());
    yaml.textContent = asYaml(draft.spec) || "# Nothing is chosen yet.";
  });
  const command = `loraworks submit job.yaml --url ${quoted(addressOf("/").href.replace(/\/$/, ""))}`;
  const use = `Save it as \`job.yaml\`, and run this${storedKey() ? " with your key in `LORAWORKS_API_KEY`" : ""}:`;
  const panels = {
    curl: ["curl", () => snippet(curl)],
    yaml: ["YAML", () => h(".stack", snippet(yaml), h("p.hint", prose(use)), snippet(h("pre", command)))],
  };
  return card("The same, from a terminal", null, tabs(panels));
}
