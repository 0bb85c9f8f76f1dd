// Starting a sweep: the form of a new project, with a step that says which settings to vary.

import { api, projectPath } from "../../api.js";
import * as format from "../../format.js";
import { heading } from "../../parts/blocks.js";
import { chosenIn, specSettings } from "../../spec/schema.js";
import { openForm, step } from "../new/form.js";
import { spaceEditor, sweepOptions } from "./space.js";

function specIn(query) {
  try {
    return { ...JSON.parse(query.get("spec")) };
  } catch {
    throw new Error("The `spec` in this address is not JSON. Copy the whole link again.");
  }
}

/** It opens on the settings of a project, or on those in the address's `spec`, or on none. */
export default async function newSweep({ parts: [id], query, signal }) {
  const [settings, project] = await Promise.all([specSettings(), id && api(projectPath(id), { signal })]);
  const given = project || specIn(query);
  const { draft, layout, actionBar } = await openForm(chosenIn(given, settings), query, signal);

  async function send(once) {
    const body = { spec: draft.spec, ...sweepOptions(draft) };
    try {
      return `/sweeps/${(await api("sweeps", { body, headers: { "Idempotency-Key": once } })).id}`;
    } catch (error) {
      error.param = error.param?.replace(/^spec\./, ""); // as the form's fields are named
      throw error;
    }
  }

  const editor = step(5, "What to vary", spaceEditor(draft, settings));
  const title = project ? `Sweep ${format.projectName(project)}` : "New sweep";
  const about = "It trains the job several times, and names the trial with the best held-out loss or reward.";
  // If the job is already described, all that is left to choose is in the last step.
  if (draft.source && draft.spec.base_model) Object.assign(editor, { tabIndex: -1 }).dataset.focus = "scroll";
  return [
    heading(title, about),
    layout({ steps: editor }),
    actionBar([{ label: "Start the sweep", send, icon: "play", primary: true }]),
  ];
}
