// Several runs on one chart, with the settings that differ.

import { api, projectPath } from "../api.js";
import { h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { card, heading, swatch, table } from "../parts/blocks.js";
import { link } from "../parts/buttons.js";
import { chart } from "../parts/chart.js";
import { lineOf, logSwitch, metric, metricNames } from "../parts/metrics.js";
import { empty, linkNotice } from "../parts/states.js";
import { statusBadge } from "../parts/status.js";
import { same, specSettings } from "../spec/schema.js";

export const MOST_COMPARED = 8;

export default async function compare({ query, signal }) {
  const ids = [...new Set(query.get("ids")?.split(",").filter(Boolean))].slice(0, MOST_COMPARED);
  const back = link("Choose projects", "#/");
  if (ids.length < 2) {
    return h(".card", empty("curve", "Nothing to compare", "Tick two or more projects in the list.", back));
  }
  const runs = ids.map((id, color) => ({ id, color, series: {} }));
  const [picture, draw] = chart("The runs' curves", true);
  const choice = h("select", { "aria-label": "Metric", onchange: redraw });
  const [logBox, isLog] = logSwitch(redraw);
  const [trouble, onLink] = linkNotice();
  const [results, differences] = [h("div"), h("div")];
  const named = ({ project, color }) =>
    h(
      "a.run",
      { href: `#/projects/${project.id}` },
      swatch(color),
      h("span.clipped", format.projectName(project)),
    );

  const drawChoices = redrawer(choice, (names) =>
    names.map((name) => h("option", { value: name, selected: name === choice.value }, metric(name).label)),
  );
  const drawResults = redrawer(results, () =>
    table(
      "Results",
      ["Run", "Held-out loss", "Training loss", "Steps", "Tokens a second", "Status"],
      runs.map((run) => {
        const {
          current_step: step,
          current_loss: loss,
          eval_loss: heldOut,
          tokens_per_second: speed,
        } = run.project;
        return [
          named(run),
          format.loss(heldOut),
          format.loss(loss),
          format.count(step),
          format.count(speed),
          statusBadge(run.project),
        ];
      }),
    ),
  );
  const drawDifferences = redrawer(differences, (rows) =>
    rows.length
      ? table(
          "Settings that differ",
          ["Setting", ...runs.map(named)],
          rows.map(([name, ...values]) => [h("code", name), ...values]),
        )
      : h("p.muted", "These runs have the same settings."),
  );

  function redraw() {
    const lines = runs.map((run) =>
      lineOf(choice.value, run.series, format.projectName(run.project), run.color),
    );
    draw({ ...metric(choice.value), lines, log: isLog() });
  }

  async function load(run) {
    const project = await api(projectPath(run.id), { signal });
    if (run.lastStep !== project.current_step) {
      ({ series: run.series, last_step: run.lastStep } = await api(projectPath(run.id, "curves"), {
        signal,
      }));
    }
    run.project = project;
  }

  async function refresh() {
    const [settings] = await Promise.all([specSettings(), ...runs.map(load)]);
    const projects = runs.map((run) => run.project);
    const differing = Object.keys(settings).filter(
      (name) => name !== "name" && projects.some((project) => !same(project[name], projects[0][name])),
    );
    drawChoices(metricNames({ loss: null }, ...runs.map((run) => run.series)));
    drawResults(projects);
    drawDifferences(
      differing.map((name) => [name, ...projects.map((project) => format.setting(project[name]))]),
    );
    redraw();
  }

  await refresh();
  every(3, signal, refresh, onLink);
  return [
    heading(`Compare ${runs.length} runs`, null, back),
    trouble,
    card("Curves", [logBox, choice], picture),
    card("Results", null, results),
    card("Settings that differ", null, differences),
  ];
}
