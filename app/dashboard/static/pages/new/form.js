// The form that writes a spec, whatever is then done with it.

import { leaveFor } from "../../address.js";
import { api } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { card } from "../../parts/blocks.js";
import { button, link } from "../../parts/buttons.js";
import { notice } from "../../parts/states.js";
import { Resources } from "../../spec/resources.js";
import { specSettings } from "../../spec/schema.js";
import { datasetPicker, withTrainingFile } from "./dataset.js";
import { Draft } from "./draft.js";
import { fitCard } from "./fit.js";
import { goalPicker, namedColumns } from "./goal.js";
import { modelPicker } from "./model.js";
import { problem } from "./problems.js";
import { reportCard } from "./report.js";
import { savedDraft } from "./saved_drafts.js";
import { settingsForm } from "./settings.js";

export const step = (number, title, ...content) => card([h("span.step", number), title], null, content);

/** The address's `set` is a JSON object of settings to change, in which null restores a default. */
function changesIn(query, settings) {
  try {
    const entries = Object.entries(JSON.parse(query.get("set") ?? "{}"));
    if (entries.every(([name]) => Object.hasOwn(settings, name.split(".")[0])))
      return Object.fromEntries(entries.map(([name, value]) => [name, value ?? undefined]));
  } catch {
    // refused below
  }
  throw new Error(
    "The `set` in this address should be a JSON object of settings. Copy the whole link again.",
  );
}

/**
 * Opens a form on `spec`, changed by the query's `set` and `dataset`, or as the user last left it. It gives:
 *   draft               what is being written. `draft.spec` is a body for the API.
 *   layout(own)         the page's content. `own.steps` and `own.checks` are further cards for its two columns.
 *   actionBar(actions)  the buttons that send it. Each has a `label`, a `button`'s options, and a `send` that
 *                       takes an idempotency key and returns the address to go to.
 */
export async function openForm(spec, query, signal) {
  const [settings, resources, recent, devices] = await Promise.all([
    specSettings(),
    Resources.load(signal),
    api("projects?limit=20", { signal }),
    api("device-sizes", { signal }),
  ]);
  const header = namedColumns(spec).every(([, column]) => typeof column !== "number");
  const draft = new Draft(spec, { header }, resources, signal);
  draft.view.file = draft.file;
  if (query.has("dataset")) draft.update(...withTrainingFile(draft, resources, query.get("dataset")));
  draft.update(changesIn(query, settings));

  const saved = savedDraft(draft.spec);
  if (saved.found) Object.assign(draft, { spec: saved.found.spec, view: saved.found.view });
  // What is still being typed counts too, and a field gives it up when it loses the focus.
  function keep() {
    document.activeElement?.blur();
    saved.save(draft);
  }
  signal.addEventListener("abort", keep);
  addEventListener("pagehide", keep, { signal });

  const layout = ({ steps, checks } = {}) => [
    saved.found && restoredNotice(saved),
    h(
      ".columns.form",
      h(
        ".stack",
        step(1, "Data", datasetPicker(draft, settings, signal)),
        step(2, "Goal", goalPicker(draft, settings)),
        step(3, "Model", modelPicker(draft, settings, recent.data, devices.data)),
        step(4, "Settings", settingsForm(draft, settings)),
        steps,
      ),
      h(".stack.checks", reportCard(draft, settings, signal), fitCard(draft, signal), checks),
    ),
  ];
  return { draft, layout, actionBar: (actions) => actionBar(draft, saved, actions, signal) };
}

function restoredNotice(saved) {
  // A link to the present address opens the page afresh.
  const again = link("Start over", location.hash, { small: true, onclick: saved.discard });
  return h(".restored", notice("info", "This is the draft that you left.", again));
}

function actionBar(draft, saved, actions, signal) {
  const [refused, summary] = [h(".slot"), h("p.muted.clipped")];
  let once, asked;

  async function submit(send) {
    try {
      const address = await send(once);
      saved.discard();
      leaveFor(address, signal);
    } catch (error) {
      if (signal.aborted) throw error; // the button shows it on whichever page is open
      fill(refused, problem(error));
    }
  }

  const buttons = actions.map(({ label, send, ...options }) => button(label, () => submit(send), options));
  draft.watch(() => {
    // Not `disabled`, so that a press still ends the typing that would enable it.
    for (const each of buttons) each.ariaDisabled = Boolean(draft.lack);
    summary.textContent = draft.lack
      ? `${draft.lack} to start.`
      : [draft.spec.name, format.modelName(draft.spec.base_model)].filter(Boolean).join(" · ");
    if (asked === (asked = JSON.stringify([draft.spec, draft.view.own]))) return;
    once = crypto.getRandomValues(new Uint32Array(4)).join("-"); // so that a second try makes no second project
    fill(refused);
  });
  return h(".card.start-bar", refused, h(".row.apart", summary, h(".row", buttons)));
}
