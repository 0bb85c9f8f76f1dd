// One project: its heading, its progress and its tabs.

import { api, projectPath } from "../../api.js";
import { h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card, meter } from "../../parts/blocks.js";
import { link } from "../../parts/buttons.js";
import { dataReportView } from "../../parts/data_report.js";
import { empty, linkNotice, notice, waiting } from "../../parts/states.js";
import { outlook, statusBadge, stepsDone } from "../../parts/status.js";
import { tabs } from "../../parts/tabs.js";
import { actions } from "./actions.js";
import { chat } from "./chat.js";
import { details } from "./details.js";
import { files } from "./files.js";
import { log } from "./log.js";
import { overview } from "./overview.js";
import { results } from "./results.js";
import { Run } from "./run.js";

const PANELS = { overview, results, chat, data, log, details, files };

export default async function project({ parts: [id, tab], signal }) {
  const [trouble, onLink] = linkNotice();
  const run = new Run(await api(projectPath(id), { signal }), signal, onLink);
  const panels = Object.entries(PANELS).map(([name, panel]) => [
    name,
    [format.capital(name), () => panel(run)],
  ]);
  const remember = (name) =>
    history.replaceState(null, "", `#/projects/${id}${name === "overview" ? "" : `/${name}`}`);
  return [top(run), trouble, alerts(run), tabs(Object.fromEntries(panels), tab, remember)];
}

function top(run) {
  const [status, progress] = [h("span", { role: "status" }), h(".gauge")];
  const drawStatus = redrawer(status, (status, phase) => statusBadge({ status, phase }));
  const drawProgress = redrawer(progress, (share, status, ...words) => [
    meter(share, "Progress", status),
    h(
      ".row.apart.muted",
      words.map((text) => h("span", text)),
    ),
  ]);
  run.watch(["project", "files"], () => {
    const { project } = run;
    const epoch = project.current_epoch ? ` · epoch ${project.current_epoch}` : "";
    drawStatus(project.status, project.phase);
    drawProgress(project.progress, project.status, stepsDone(project) + epoch, outlook(project));
  });
  const about = h(
    "p.muted",
    `${format.modelName(run.project.base_model)} · `,
    h("span.unbroken", format.moment(run.project.created_at)),
  );
  return [
    h(
      "header.heading",
      h("div", h(".row", h("h1", format.projectName(run.project)), status), about),
      actions(run),
    ),
    progress,
  ];
}

function alerts(run) {
  const element = h(".slot");
  const draw = redrawer(element, (error, note) => [
    error && notice("bad", error, link("Change its settings", `#/projects/${run.id}/edit`, { small: true })),
    note && notice("warn", note),
  ]);
  run.watch(["project"], () => draw(run.project.error_message, run.project.queue_note));
  return element;
}

function data(run) {
  const element = h("div");
  const draw = redrawer(element, (loaded, report) => {
    if (report) return card("Data report", null, dataReportView(report));
    const text = "It appears once a worker has read the data.";
    return h(".card", loaded ? empty("search", "No data report yet", text) : waiting("Loading."));
  });
  run.watch(["files"], () => draw(Boolean(run.files), run.documents.data));
  return element;
}
