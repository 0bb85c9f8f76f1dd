// A project's page: its heading, its progress and its tabs.

import { noteAddress } from "../../address.js";
import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { meter } from "../../parts/blocks.js";
import { asItRan, measureOf } from "../../parts/outcome.js";
import { failure, skeleton } from "../../parts/states.js";
import { outlook, statusBadge, stepsDone, stoppedEarly } from "../../parts/status.js";
import { tabs } from "../../parts/tabs.js";
import { actions } from "./actions.js";
import { alerts } from "./alerts.js";
import { overview } from "./overview.js";

const TABS = ["overview", "results", "chat", "predict", "data", "log", "details", "files", "jobs"];

export function view(run, tab, trouble) {
  const panels = TABS.map((name) => [name, [format.capital(name), () => panel(name, run)]]);
  const remember = (name) =>
    noteAddress(`/projects/${run.id}${name === "overview" ? "" : `/${name}`}`, run.signal);
  return [top(run), trouble, alerts(run), tabs(Object.fromEntries(panels), tab, remember)];
}

/** Each is the function of that name in the module of that name, which is fetched when it is first wanted. */
function panel(name, run) {
  if (name === "overview") return overview(run);
  const element = h("div", skeleton());
  import(`./${name}.js`).then(
    (module) => fill(element, module[name](run)),
    (error) => fill(element, failure(error)),
  );
  return element;
}

function top(run) {
  const [title, status, about] = [h("h1"), h("span", { role: "status" }), h("p.muted.about")];
  const progress = h(".gauge");
  const drawTitle = redrawer(title, (name) => name);
  const drawStatus = redrawer(status, (status, phase) => statusBadge({ status, phase }));
  const drawAbout = redrawer(about, (model, created, owner) => [
    h("span", format.modelName(model)),
    h("span", h("span.unbroken", format.moment(created)), owner && ` · by ${owner}`),
  ]);
  const drawProgress = redrawer(progress, (share, status, ...words) => [
    meter(share, "Progress", status),
    h(
      ".row.apart.muted",
      words.map((text) => h("span", text)),
    ),
  ]);
  run.watch(["project", "files"], () => {
    const { project } = run;
    drawTitle(format.projectName(project));
    drawStatus(project.status, project.phase);
    drawAbout(asItRan(project).base_model, project.created_at, project.owner_name);
    drawProgress(project.progress, project.status, place(run), outlook(project));
  });
  return [h("header.heading", h("div", h(".row", title, status), about), actions(run)), progress];
}

const whyStopped = (project, report) =>
  report?.verdicts?.some(({ code }) => code === "no_reward_signal")
    ? "the rewards never differed"
    : `the held-out ${measureOf(project)} no longer improved`;

function place({ project, documents: { report } }) {
  const kept = report?.exported_step;
  return [
    stepsDone(project) + (stoppedEarly(project) ? `, as ${whyStopped(project, report)}` : ""),
    project.current_epoch && `epoch ${project.current_epoch}`,
    (kept < project.current_step || (kept && stoppedEarly(project))) && `step ${format.count(kept)} was kept`,
  ]
    .filter(Boolean)
    .join(" · ");
}
