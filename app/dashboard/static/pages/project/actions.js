// What can be done to a project in its present state.

import { leaveFor } from "../../address.js";
import { api, artifactPath, download, projectPath } from "../../api.js";
import { h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { button, confirmed, link } from "../../parts/buttons.js";

const OFFERED = {
  created: ["delete", "clone", "sweep", "edit", "start"],
  queued: ["clone", "cancel", "pause"],
  running: ["clone", "cancel", "pause"],
  pausing: ["clone", "cancel", "resume"],
  cancelling: ["clone"],
  paused: ["delete", "clone", "cancel", "resume"],
  completed: ["delete", "clone", "sweep", "download"],
  failed: ["delete", "clone", "edit", "retry"],
  cancelled: ["delete", "clone", "edit", "retry"],
};
// The first that a project has is its result.
const RESULTS = {
  adapter: "adapter.zip",
  model: "model.zip",
  "lora_model.safetensors": "lora_model.safetensors",
};

export function actions(run) {
  const named = () => `“${format.shortened(format.projectName(run.project), 80)}”`;

  async function cancel() {
    const text = "You can start it again later, from its last checkpoint.";
    if (await confirmed(`Cancel ${named()}?`, text, "Cancel the project")) await run.act("cancel");
  }

  async function remove() {
    const text = "Its checkpoints and results go with it. This cannot be undone.";
    if (!(await confirmed(`Delete ${named()}?`, text, "Delete the project"))) return;
    await api(projectPath(run.id), { method: "DELETE" });
    leaveFor("/", run.signal);
  }

  const makers = {
    start: () => button("Start", () => run.act("start"), { icon: "play", primary: true }),
    retry: () => button("Start again", () => run.act("start"), { icon: "play", primary: true }),
    resume: () => button("Resume", () => run.act("resume"), { icon: "play", primary: true }),
    pause: () => button("Pause", () => run.act("pause"), { icon: "pause" }),
    cancel: () => button("Cancel", cancel, { icon: "close" }),
    clone: () => link("Clone", `#/projects/${run.id}/clone`, { icon: "copy" }),
    sweep: () =>
      link("Sweep", `#/projects/${run.id}/sweep`, { icon: "sliders", title: "Try several settings" }),
    edit: () => link("Edit", `#/projects/${run.id}/edit`, { icon: "edit" }),
    delete: () => button("Delete", remove, { icon: "trash", bare: true }),
    download: (result) =>
      result &&
      button("Download", () => download(artifactPath(run.id, RESULTS[result])), {
        icon: "download",
        primary: true,
        title: RESULTS[result],
      }),
  };
  const element = h(".row");
  const draw = redrawer(element, (names, result) => names.map((name) => makers[name](result)));
  run.watch(["project", "files"], () => {
    const focused = element.contains(document.activeElement);
    draw(
      OFFERED[run.project.phase] ?? OFFERED[run.project.status],
      Object.keys(RESULTS).find((path) => run.has(path)),
    );
    if (focused && !element.contains(document.activeElement)) element.lastChild.focus();
  });
  return element;
}
