// How a project is run: its plan, its settings, its attempts and what it was made from.

import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { badge, card, facts, prose, table } from "../../parts/blocks.js";
import { asItRan, automatic, shownSetting } from "../../parts/outcome.js";
import { planView } from "../../parts/plan.js";
import { snippet } from "../../parts/snippet.js";
import { notice, waiting } from "../../parts/states.js";
import { asYaml } from "../../spec/as_text.js";
import { chosenIn, specSettings } from "../../spec/schema.js";

const TONES = { crashed: "failed", requeued: "queued" };

export function details(run) {
  const [plan, attempts, settings] = [h("div"), h("div"), h(".stack", waiting("Loading."))];
  const [chosen, provenance] = [h(".slot"), h(".slot")];
  const drawChosen = redrawer(chosen, chosenForYou);
  const drawProvenance = redrawer(provenance, (found) => found && provenanceOf(found));
  const drawPlan = redrawer(plan, (found) =>
    found ? planView(found) : h("p.muted", "It is measured just before the first step."),
  );
  const drawAttempts = redrawer(attempts, (found) =>
    found.length
      ? table("Attempts", ["Outcome", "To step", "Ran for", "Started", "Worker"], found.map(attempt))
      : h("p.muted", "No worker has taken the project yet."),
  );
  run.watch(["files"], () => {
    const { report, plan: first } = run.documents;
    drawPlan(report ? { ...report.plan, peak_memory_bytes: report.peak_memory_bytes } : first);
    drawChosen(Object.entries(automatic(run.project, report, first)));
    drawAttempts(run.attempts);
    drawProvenance(report?.provenance ?? null);
  });
  specSettings().then(
    (known) => {
      const draw = redrawer(settings, (values) => settingsOf(run.id, values, known));
      const settingsIn = (project) =>
        Object.fromEntries(Object.keys(known).map((name) => [name, project[name]]));
      run.watch(["project"], () => draw(settingsIn(asItRan(run.project))));
    },
    (error) => fill(settings, notice("bad", error.message)),
  );
  return h(
    ".stack",
    h(".columns.even", card("Plan", null, plan), card("Settings", null, settings)),
    chosen,
    card("Attempts", null, attempts),
    provenance,
  );
}

function chosenForYou(entries) {
  const item = ([name, { value, reason }]) =>
    h(
      reason ? "li.explained" : "li",
      h("span", h("code", name), " ", h("b", shownSetting(value))),
      reason && h("p.muted", prose(reason)),
    );
  const inOrder = entries.toSorted(([, one], [, other]) => !one.reason - !other.reason);
  return entries.length > 0 && card("What auto became", null, h("ul.automatic", inOrder.map(item)));
}

function provenanceOf({ base_model: base, hub_datasets: datasets, versions }) {
  const hashes = [
    ...(base.revision ? [[`Commit of ${base.name}`, base.revision]] : []),
    ...Object.entries(base.weights).map(([file, hash]) => [`SHA-256 of ${file}`, hash]),
    ...datasets.map(({ name, revision }) => [`Commit of ${name}`, revision ?? "unknown"]),
  ];
  const libraries = Object.entries(versions).map((entry) => entry.join(" "));
  const shown = hashes.map(([name, hash]) => [name, h("code", { title: hash }, hash.slice(0, 12))]);
  return card("Provenance", null, facts({ ...Object.fromEntries(shown), Versions: libraries.join(", ") }));
}

function settingsOf(id, project, known) {
  const chosen = chosenIn(project, known);
  const rest = Object.keys(known).filter((name) => !(name in chosen) && project[name] != null);
  const defaults = facts(Object.fromEntries(rest.map((name) => [name, format.setting(project[name])])));
  return [
    facts({ "Project id": h("code", id) }),
    snippet(h("pre", asYaml(chosen))),
    h("details", h("summary", "Left at their defaults"), defaults),
  ];
}

function attempt({
  started_at: start,
  ended_at: end,
  outcome,
  message,
  worker_id: worker,
  devices,
  last_step: step,
}) {
  const status = outcome ?? "running";
  return [
    [
      badge(TONES[status] ?? status, format.capital(status)),
      message && h("p.muted.cause", message.split(" Its log ends:")[0]),
    ],
    format.count(step),
    h("span.unbroken", format.duration(end && format.secondsBetween(start, end))),
    h("span.unbroken", format.moment(start)),
    [h("span.unbroken", worker), h("p.muted", devices.join(", "))],
  ];
}
