// A project's follow-up jobs: how far each is, what it made, and cancelling or deleting it.

import { api, artifactPath, download, projectPath } from "../../api.js";
import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card, meter, prose } from "../../parts/blocks.js";
import { button, confirmed } from "../../parts/buttons.js";
import { metric } from "../../parts/metrics.js";
import { empty, notice, waiting } from "../../parts/states.js";
import { isUnderWay, outlook, statusBadge } from "../../parts/status.js";

// For each kind, its title, and from its result a summary and the file to download.
const KINDS = {
  evaluate: {
    title: "Evaluation",
    summary: ({ evaluations }) =>
      evaluations
        .map((each) => `${each.name}: ${each.measure} ${metric(each.measure).shown(each.result.value)}`)
        .join(", "),
  },
  merge: {
    title: "Merge",
    summary: (result) => `${result.dtype}, ${format.bytes(result.size_bytes)}`,
    file: () => "merged.zip",
  },
  export: {
    title: "GGUF export",
    summary: (result) => `${result.quantization}, ${format.bytes(result.size_bytes)}`,
    file: () => "gguf.zip",
  },
  predict: {
    title: "Predictions",
    summary: ({ rows, failed, new_columns: columns }) =>
      `${format.counted(rows, "row")}${failed ? `, of which ${format.count(failed)} failed` : ""}. ` +
      `New columns: ${columns.join(", ")}`,
    file: (result) => result.file,
  },
};
const SHOWN_ERRORS = 3;

const kindOf = ({ kind }) => KINDS[kind] ?? { title: format.capital(kind) };

export function jobs(run) {
  const none = h("div");
  const text =
    "Evaluations, predictions, merges and exports are listed here. They start from the other tabs.";
  const draw = redrawer(none, (loaded) =>
    loaded ? empty("chip", "No other jobs", text) : waiting("Loading."),
  );
  run.watch(["files"], () => {
    draw(Boolean(run.files));
    none.hidden = run.jobs.length > 0;
  });
  return card("Jobs", null, jobList(run), none);
}

/** The jobs that `wanted` is true of, the newest first. A row is kept, so that the keyboard's place is. */
export function jobList(run, wanted = () => true) {
  const list = h("ul.jobs");
  let rows = new Map();
  run.watch(["files"], () => {
    const found = run.jobs.filter(wanted);
    if (String(found.map(({ id }) => id)) !== String([...rows.keys()])) {
      rows = new Map(found.map((job) => [job.id, rows.get(job.id) ?? row(run, job)]));
      fill(
        list,
        [...rows.values()].map(([element]) => element),
      );
    }
    for (const job of found) rows.get(job.id)[1](job);
    list.hidden = !found.length;
  });
  return list;
}

/** An element, and the function that brings it up to date. */
function row(run, first) {
  const { title, file } = kindOf(first);
  const [status, tools, body] = [h("span"), h(".row"), h(".slot")];
  const named = `this ${title.replace(/^(?!GGUF)./, (letter) => letter.toLowerCase())} job`;

  async function act(path, method) {
    await api(projectPath(run.id, "jobs", first.id, ...path), { method });
    await run.refresh();
  }

  async function remove() {
    const text = `It was started on ${format.moment(first.created_at)}. Its files and results go with it.`;
    if (await confirmed(`Delete ${named}?`, text, "Delete the job")) await act([], "DELETE");
  }

  const save = (label, name, look) =>
    button(label, () => download(artifactPath(run.id, `${first.id}/${name}`)), { ...look, small: true });
  const drawStatus = redrawer(status, (status, phase) => statusBadge({ status, phase }));
  const drawTools = redrawer(tools, (underWay, made, hasLog) => [
    made && save(made, made, { icon: "download" }),
    hasLog && save(`The log of ${named}`, "train.log", { icon: "file", bare: true }),
    underWay
      ? button("Cancel", () => act(["cancel"], "POST"), {
          icon: "close",
          small: true,
          "aria-label": `Cancel ${named}`,
        })
      : button(`Delete ${named}`, remove, { icon: "trash", bare: true, small: true }),
  ]);
  const drawBody = redrawer(body, state);

  function update(job) {
    const hasLog = !isUnderWay(job) && run.has(`${job.id}/train.log`);
    drawStatus(job.status, job.phase);
    drawTools(isUnderWay(job), job.result && file?.(job.result), hasLog);
    drawBody(job);
  }
  const about = h(".row", h("b", title), status, h("span.muted.unbroken", format.moment(first.created_at)));
  return [h("li", h(".row.apart", about, tools), body), update];
}

function state(job) {
  if (job.error_message) return notice("bad", job.error_message);
  if (job.status === "queued") return h("p.muted", `${outlook(job)}. `, prose(job.queue_note ?? ""));
  if (job.status === "running" && job.total_steps) {
    const done = `${format.count(job.current_step)} of ${format.counted(job.total_steps, "row")}`;
    const words = h(".row.apart.muted", h("span", done), h("span", outlook(job)));
    return h(".gauge", meter(job.progress, "Rows done", "running"), words);
  }
  if (!job.result) return null;
  const { notes = [], errors = [] } = job.result;
  return [
    h("p.muted", kindOf(job).summary?.(job.result)),
    [...errors.slice(0, SHOWN_ERRORS), ...notes].map((note) => notice("warn", note)),
  ];
}
