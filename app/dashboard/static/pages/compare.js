// Several runs on one chart, with their results and the settings that differ.

import { api, artifactPath, datasetPath, projectPath, unlessGone } from "../api.js";
import { h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { card, heading, swatch, table } from "../parts/blocks.js";
import { link } from "../parts/buttons.js";
import { chart } from "../parts/chart.js";
import { leadingScore, lineOf, logSwitch, metric, metricNames } from "../parts/metrics.js";
import {
  asItRan,
  automatic,
  heldOutValue,
  measureOf,
  shownSetting,
  throughput,
  trainingValue,
} from "../parts/outcome.js";
import { empty, linkNotice, notice } from "../parts/states.js";
import { statusBadge, stoppedEarly } from "../parts/status.js";
import { same, specSettings } from "../spec/schema.js";

export const MOST_COMPARED = 8;

export default async function compare({ query, signal }) {
  const ids = [...new Set(query.get("ids")?.split(",").filter(Boolean))].slice(0, MOST_COMPARED);
  const back = link("Choose projects", ids.length ? `#/?ids=${ids.map(encodeURIComponent)}` : "#/");
  let runs = ids.map((id, color) => ({ id, color, series: {} }));
  const [picture, draw] = chart("The runs' curves", true);
  const choice = h("select", { "aria-label": "Metric", onchange: redraw });
  const [logBox, isLog] = logSwitch(redraw);
  const [trouble, onLink] = linkNotice();
  const [title, notes, results, differences] = [h("span"), h(".slot"), h(".compared"), h(".compared")];
  const uploads = new Map(); // each one's file name, by its id

  const drawChoices = redrawer(choice, (names) =>
    names.map((name) => h("option", { value: name, selected: name === choice.value }, metric(name).label)),
  );
  const drawNotes = redrawer(notes, (gone, edited) => [
    gone > 0 && notice("warn", `${format.counted(gone, "project")} of these can no longer be found.`),
    edited.map((name) =>
      notice("info", `“${name}” has been edited since it ran. These are the settings that it ran with.`),
    ),
  ]);
  const drawResults = redrawer(results, () => resultsTable(runs));
  const drawDifferences = redrawer(differences, (rows) =>
    rows.length
      ? table(
          "Settings that differ",
          ["Setting", ...runs.map(named)],
          rows.map(([name, values]) => [
            h("code", name),
            ...values.map((each) => settingCell(each, uploads)),
          ]),
        )
      : h("p.muted", "These runs have the same settings."),
  );

  function redraw() {
    const lines = runs.map((run) =>
      lineOf(choice.value, run.series, format.projectName(run.project), run.color),
    );
    draw({ ...metric(choice.value), lines, log: isLog() });
  }

  async function nameUploads(rows, settings) {
    const used = rows.flatMap(([name, values]) => (settings[name].refersTo === "upload" ? values : []));
    for (const { value: id } of used) {
      if (!id || uploads.has(id)) continue;
      const found = await unlessGone(api(datasetPath(id), { signal }));
      uploads.set(id, found?.filename ?? "A deleted upload");
    }
  }

  async function refresh() {
    const [settings] = await Promise.all([specSettings(), ...runs.map((run) => load(run, signal))]);
    runs = runs.filter((run) => run.project);
    const [projects, rows] = [runs.map((run) => run.project), differing(settings, runs)];
    await nameUploads(rows, settings);
    const edited = projects.filter((project) => Object.keys(project.settings_before_edit).length);
    title.textContent = `Compare ${format.counted(runs.length, "run")}`;
    drawNotes(ids.length - runs.length, edited.map(format.projectName));
    const names = metricNames({ loss: null }, ...runs.map((run) => run.series));
    drawChoices([...new Set([...measuresOf(runs), ...names])]);
    drawResults(projects);
    drawDifferences(rows, projects.map(format.projectName));
    redraw();
  }

  await refresh();
  if (runs.length < 2) {
    const nothing = empty("curve", "Nothing to compare", "Tick two or more projects in the list.", back);
    return [notes, h(".card", nothing)];
  }
  every(3, signal, refresh, onLink);
  return [
    heading(title, null, back),
    trouble,
    notes,
    card("Curves", [logBox, choice], picture),
    card("Results", null, results),
    card("Settings that differ", null, differences),
  ];
}

/** Brings a run up to date. Its `project` is null once that has been deleted. */
async function load(run, signal) {
  const get = (path) => api(path, { signal });
  const project = await unlessGone(get(projectPath(run.id)));
  const stage = project && `${project.status} ${project.output_path}`;
  if (project && (run.stage !== stage || run.lastStep !== project.current_step))
    ({ series: run.series, last_step: run.lastStep } = await get(projectPath(run.id, "curves")));
  if (project && (run.stage !== stage || (run.lastStep && !run.plan))) {
    const { data: files } = await get(projectPath(run.id, "artifacts"));
    const read = (name) => (files.some(({ path }) => path === name) ? get(artifactPath(run.id, name)) : null);
    [run.report, run.plan] = await Promise.all(["report.json", "plan.json"].map(read));
  }
  Object.assign(run, { project, stage });
}

const named = ({ project, color }) =>
  h(
    "a.run",
    { href: `#/projects/${project.id}` },
    swatch(color),
    h("span.clipped", format.projectName(project)),
  );

const measuresOf = (runs) => [...new Set(runs.map(({ project }) => measureOf(project)))];

function resultsTable(runs) {
  const scores = runs.map(({ series, report }) => leadingScore(series, report));
  const lead = scores.find(Boolean);
  const rows = runs.map((run, at) => {
    const { project, series, report } = run;
    const score = lead && scores[at]?.name === lead.name ? scores[at].value : null;
    return [
      named(run),
      ...(lead ? [lead.shown(score)] : []),
      ...measuresOf(runs).flatMap((name) =>
        [heldOutValue(project, series), trainingValue(project)].map((value) =>
          metric(name).shown(name === measureOf(project) ? value : null),
        ),
      ),
      [format.count(project.current_step), stoppedEarly(project) && h("p.muted.unbroken", "stopped early")],
      format.count(throughput(project, report)),
      statusBadge(project),
    ];
  });
  const figures = [
    ...measuresOf(runs).flatMap((name) => [`Held-out ${name}`, `Training ${name}`]),
    "Steps",
    "Tokens a second",
  ];
  return table("Results", ["Run", ...(lead ? [metric(lead.name).label] : []), ...figures, "Status"], rows);
}

/** [name, a { value, wasAuto, reason } for each run], for the settings that did not come to the same. */
function differing(settings, runs) {
  const known = runs.map(({ project, report, plan }) => [asItRan(project), automatic(project, report, plan)]);
  const valuesOf = (name) =>
    known.map(([project, chosen]) =>
      name in chosen ? { ...chosen[name], wasAuto: true } : { value: project[name] },
    );
  function differs([name, values]) {
    // Where all are `auto`, one that has not yet become a value is no difference.
    const allAuto = values.every(({ value, wasAuto }) => wasAuto || value === "auto");
    const compared = values.filter(({ value }) => !(allAuto && value === "auto"));
    return name !== "name" && compared.some(({ value }) => !same(value, compared[0].value));
  }
  return Object.keys(settings)
    .map((name) => [name, valuesOf(name)])
    .filter(differs);
}

function settingCell({ value, wasAuto, reason }, uploads) {
  if (uploads.has(value)) return h("span", { title: value }, uploads.get(value));
  return [shownSetting(value), wasAuto && [" ", h("span.tag", "auto")], reason && h("p.hint", reason)];
}
