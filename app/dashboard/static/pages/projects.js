// The list of projects.

import { noteAddress } from "../address.js";
import { api, projectPath, unlessGone } from "../api.js";
import { fill, h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { heading, meter, prose } from "../parts/blocks.js";
import { button, link } from "../parts/buttons.js";
import { icon } from "../parts/icons.js";
import { metric } from "../parts/metrics.js";
import { asItRan, heldOutValue, measureOf, trainingValue } from "../parts/outcome.js";
import { empty, linkNotice } from "../parts/states.js";
import { outlook, statusBadge, statusName, stepsDone } from "../parts/status.js";
import { MOST_COMPARED } from "./compare.js";

const PAGE = 20;
const STATUSES = ["running", "queued", "paused", "completed", "failed", "cancelled", "created"];

const newProject = () => link("New project", "#/new", { icon: "plus", primary: true });

export default async function projects({ query, signal }) {
  const picked = new Set(query.get("ids")?.split(",").filter(Boolean).slice(0, MOST_COMPARED));
  const [list, pager] = [h(".card.flush"), h(".row.apart.pager")];
  const [trouble, onLink] = linkNotice();
  const compare = button("Compare", () => (location.hash = `/compare?ids=${[...picked]}`), { icon: "curve" });
  const untick = button("Untick all", () => [...picked].forEach((id) => pick(id, false)), {
    icon: "close",
    bare: true,
  });
  let [rows, asked] = [new Map(), 0];
  query.delete("ids");

  // The address has the filter, the id that each page so far ended on, and the ticks. So Back keeps them.
  function remember() {
    const all = new URLSearchParams([...query, ...(picked.size ? [["ids", [...picked]]] : [])]);
    noteAddress(`/${all.size ? `?${all}` : ""}`, signal);
  }

  function go(change) {
    change();
    remember();
    return refresh().then(() => onLink(null), onLink);
  }

  function filter(name, value) {
    return go(() => {
      query.delete("after");
      if (value) query.set(name, value);
      else query.delete(name);
    });
  }

  function pick(id, on) {
    picked[on ? "add" : "delete"](id);
    remember();
    drawTicks();
  }

  function drawTicks() {
    for (const [id, { box }] of rows) {
      box.checked = picked.has(id);
      box.disabled = !box.checked && picked.size >= MOST_COMPARED;
    }
    compare.disabled = picked.size < 2;
    compare.title = compare.disabled ? `Tick 2 to ${MOST_COMPARED} projects` : "";
    compare.lastChild.data = picked.size ? `Compare ${picked.size}` : "Compare";
    untick.hidden = !picked.size;
  }

  async function untickIfDeleted(id) {
    if (!(await unlessGone(api(projectPath(id, "progress"), { signal })))) pick(id, false);
  }

  const drawPager = redrawer(pager, (before, last) => {
    const previous = () => go(() => query.delete("after", before.at(-1)));
    const next = () => go(() => query.append("after", last));
    return (
      (last || before.length > 0) && [
        button("Newer", previous, { icon: "back", disabled: !before.length }),
        h("span.muted", `Page ${before.length + 1}`),
        button("Older", next, { icon: "next", disabled: !last }),
      ]
    );
  });

  async function refresh() {
    const turn = ++asked;
    const [page, ends] = await pageAfter(query, query.getAll("after"), signal);
    if (turn !== asked) return;
    if (String(ends) !== String(query.getAll("after"))) {
      query.delete("after");
      for (const id of ends) query.append("after", id);
      remember();
    }
    const ids = page.data.map((project) => project.id);
    // Rows are kept while they can be, so that the keyboard's place is.
    if (!ids.length || String(ids) !== String([...rows.keys()])) {
      rows = new Map(page.data.map((project) => [project.id, row(project, pick)]));
      if (ids.length) fill(list, listed([...rows.values()].map(({ element }) => element)));
      else if (list.dataset.emptyFor !== String(query)) fill(list, nothing(query.size));
      list.dataset.emptyFor = ids.length ? "-" : query;
    }
    for (const project of page.data) rows.get(project.id).update(project);
    drawTicks();
    drawPager(ends, page.has_more && ids.at(-1));
    filters.hidden = compare.hidden = !ids.length && !query.size;
    await Promise.all([...picked].filter((id) => !rows.has(id)).map(untickIfDeleted));
  }

  const filters = filterBar(query, filter);
  await refresh();
  every(2, signal, refresh, onLink);
  return [
    heading("Projects", "Each trains one model on one set of data.", untick, compare, newProject()),
    trouble,
    filters,
    list,
    pager,
  ];
}

/**
 * The page that follows those which ended on the ids `ends`, and the ids that they end on now.
 * If the last of them has been deleted, the page before says which project took its place.
 */
async function pageAfter(query, ends, signal) {
  const wanted = new URLSearchParams({ ...Object.fromEntries(query), limit: PAGE });
  if (ends.length) wanted.set("after", ends.at(-1));
  else wanted.delete("after");
  const page = await api(`projects?${wanted}`, { signal }).catch((error) => {
    if (error.param !== "after") throw error;
  });
  if (page?.data.length || !ends.length) return [page, ends];
  const [before, earlier] = await pageAfter(query, ends.slice(0, -1), signal);
  return before.has_more ? pageAfter(query, [...earlier, before.data.at(-1).id], signal) : [before, earlier];
}

function filterBar(query, filter) {
  const chips = ["", ...STATUSES].map((status) => {
    const checked = status === (query.get("status") ?? "");
    const radio = h("input", {
      type: "radio",
      name: "status",
      checked,
      onchange: () => filter("status", status),
    });
    return h("label", radio, status ? statusName(status) : "All");
  });
  let timer;
  function oninput({ target }) {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && filter("search", target.value.trim()), 200);
  }
  const label = "Search by name or model";
  const box = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    maxlength: 200,
    value: query.get("search"),
    oninput,
  });
  return h(
    ".filters",
    h(".chips", { role: "radiogroup", "aria-label": "Status" }, chips),
    h(".search", icon("search"), box),
  );
}

function nothing(filtered) {
  if (filtered)
    return empty(
      "search",
      "No project matches",
      "Try another status or other words.",
      link("Show all", "#/"),
    );
  const text = "Drop a spreadsheet, a file of conversations or a zip of pictures, and pick a model to teach.";
  return empty("curve", "Train your first model", text, newProject());
}

function listed(rows) {
  const headings = [
    h("span.unseen", "Compare"),
    "Project",
    "Status",
    "Progress",
    "Loss",
    "Held-out",
    "Created",
  ];
  return h(
    "table.projects",
    h(
      "thead",
      h(
        "tr",
        headings.map((text) => h("th", { scope: "col" }, text)),
      ),
    ),
    h("tbody", rows),
  );
}

/** A row's element, its check box, and the function that brings it up to date. */
function row(first, pick) {
  const onchange = ({ target }) => pick(first.id, target.checked);
  const box = h("input", {
    type: "checkbox",
    "aria-label": `Compare ${format.projectName(first)}`,
    onchange,
  });
  const name = h("a.clipped", { href: `#/projects/${first.id}` });
  const model = h("p.muted.clipped");
  const cells = ["status", "progress", "figure", "figure", "muted.created"].map((look) => h(`td.${look}`));

  let drawn;

  function update(project) {
    if (drawn === (drawn = JSON.stringify(project) + format.ago(project.created_at))) return;
    name.textContent = format.projectName(project);
    model.textContent = [project.owner_name, format.modelName(asItRan(project).base_model)]
      .filter(Boolean)
      .join(" · ");
    const note = project.error_message ?? project.queue_note;
    const words = note
      ? h("p.muted.clipped", { title: note }, project.queue_note && `${outlook(project)}. `, prose(note))
      : h(".row.apart.muted", h("span", stepsDone(project)), h("span", outlook(project)));
    const progress = [meter(project.progress, "Progress", project.status), words];
    const losses = [trainingValue(project), heldOutValue(project)].map((value) => [
      metric(measureOf(project)).shown(value),
      value != null && measureOf(project) === "reward" && h("p.muted", "reward"),
    ]);
    [statusBadge(project), progress, ...losses, format.ago(project.created_at)].forEach((content, at) =>
      fill(cells[at], content),
    );
  }
  return { element: h("tr", h("td.pick", box), h("td.name", name, model), cells), box, update };
}
