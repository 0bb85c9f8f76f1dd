// What a project's page says above its tabs: why it failed or waits, what has been edited, and its verdicts.

import { h, redrawer } from "../../dom.js";
import { link } from "../../parts/buttons.js";
import { measureOf, shownSetting } from "../../parts/outcome.js";
import { notice } from "../../parts/states.js";
import { isPruned } from "../../parts/status.js";

const MILD_VERDICTS = ["too_few_held_out", "stopped_early"];

export function alerts(run) {
  const element = h(".slot");
  const draw = redrawer(element, (error, note, edits, verdicts, pruned) => [
    pruned && whyPruned(...pruned),
    error && notice("bad", error, link("Change its settings", `#/projects/${run.id}/edit`, { small: true })),
    note && notice("warn", note),
    edits.length > 0 && edited(edits),
    verdicts.map((each) => verdict(run.id, each)),
  ]);
  run.watch(["project", "files"], () => {
    const { project, documents } = run;
    const edits = Object.entries(project.settings_before_edit).map(([name, was]) => [
      name,
      was,
      project[name],
    ]);
    const pruned = isPruned(project) && [project.sweep_trial, measureOf(project)];
    draw(project.error_message, project.queue_note, edits, documents.report?.verdicts ?? [], pruned);
  });
  return element;
}

function whyPruned({ sweep_id: sweep, number }, measure) {
  const text =
    `The sweep stopped (pruned) trial ${number} early, as its held-out ${measure} was worse than a ` +
    "completed trial's at the same point.";
  return notice("info", text, link("Open the sweep", `#/sweeps/${sweep}`, { small: true }));
}

function edited(edits) {
  const changes = edits.map(([name, was, is]) =>
    h("li", h("code", name), ` was ${shownSetting(was)}, and will be ${shownSetting(is)}`),
  );
  const text =
    "This project has been edited since it ran. This page shows that run, with the settings that it had.";
  return notice("info", text, h("ul.edits", changes));
}

function verdict(id, { code, message, settings }) {
  const changes = Object.entries(settings).map(([name, value]) => `\`${name}: ${shownSetting(value)}\``);
  const tone = MILD_VERDICTS.includes(code) ? "info" : "warn";
  if (!changes.length) return notice(tone, message);
  const clone = `#/new?${new URLSearchParams({ clone: id, set: JSON.stringify(settings) })}`;
  return notice(
    tone,
    `${message} Settings to try: ${changes.join(", ")}.`,
    link("Clone with this advice", clone, { icon: "copy", small: true }),
  );
}
