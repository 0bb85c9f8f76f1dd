// The list of uploads, and one upload with its first rows and what uses it.

import { leaveFor } from "../address.js";
import { api, datasetPath } from "../api.js";
import { fill, h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { badge, card, heading } from "../parts/blocks.js";
import { button, confirmed, link, toast } from "../parts/buttons.js";
import { listing } from "../parts/listing.js";
import { previewTable } from "../parts/preview.js";
import { empty, linkNotice, notice, waiting } from "../parts/states.js";
import { statusName } from "../parts/status.js";
import { takeDrops, uploadEditor } from "../spec/editors/upload.js";
import { Resources } from "../spec/resources.js";

const PREVIEWED_ROWS = 10;
const USES_IN_DIALOG = 5;

export default ({ parts: [id], signal }) => (id ? one(id, signal) : all(signal));

const newProject = ({ id }, options) =>
  link("New project", `#/new?dataset=${id}`, { icon: "plus", ...options });

async function all(signal) {
  const columns = {
    File: ({ id, filename }) => h("a.clipped", { href: `#/datasets/${id}`, title: filename }, filename),
    Size: (dataset) => format.bytes(dataset.size_bytes),
    Uploaded: (dataset) => format.ago(dataset.created_at),
    "": (dataset) =>
      h(
        ".joined",
        newProject(dataset, { small: true, "aria-label": `New project from ${dataset.filename}` }),
        deleteButton(dataset, signal, () => refresh(), { small: true }),
      ),
  };
  const nothing = empty(
    "file",
    "No datasets yet",
    "A file that you upload can be used by any number of projects.",
  );
  const [list, refresh] = await listing("datasets", "Datasets", columns, nothing, signal);
  const invitation = h("span", "Drop a file here, or ", h("u", "browse"));
  const open = (id) => (location.hash = `/datasets/${id}`);
  const upload = uploadEditor(null, open, new Resources([], [], signal), invitation);
  upload.show();
  takeDrops(window, upload.send, { lit: null, signal });
  return [heading("Datasets", "The files that have been uploaded."), upload.element, list];
}

async function one(id, signal) {
  const path = datasetPath(id);
  const [rows, uses, [trouble, onLink]] = [
    h("div", waiting("Reading the first rows.")),
    h("div"),
    linkNotice(),
  ];
  const drawUses = redrawer(uses, ({ data, has_more: hasMore }) =>
    data.length ? usesList(data, hasMore) : h("p.muted", "No project uses it."),
  );
  const refresh = async () => drawUses(await api(`${path}/uses`, { signal }));
  const [dataset] = await Promise.all([api(path, { signal }), refresh()]);
  every(3, signal, refresh, onLink);
  api(`${path}/preview?rows=${PREVIEWED_ROWS}`, { signal }).then(
    (preview) =>
      fill(rows, h(".stack", previewTable(preview), preview.problem && notice("warn", preview.problem))),
    (error) => fill(rows, notice("warn", error.message)),
  );
  const about = [
    format.bytes(dataset.size_bytes),
    format.moment(dataset.created_at),
    dataset.owner_name && `by ${dataset.owner_name}`,
  ];
  return [
    heading(
      dataset.filename,
      about.filter(Boolean).join(" · "),
      deleteButton(dataset, signal, () => leaveFor("/datasets", signal)),
      newProject(dataset, { primary: true }),
    ),
    trouble,
    card("Preview", null, rows),
    card("Used by", null, uses),
  ];
}

function usesList(uses, hasMore) {
  const item = ({ project_id: id, project_name: name, kind, status }) => {
    const title = format.projectName({ id, name });
    const target = `#/projects/${id}${kind === "train" ? "" : "/jobs"}`;
    return h(
      "li",
      id.startsWith("proj-") ? h("a.clipped", { href: target }, title) : h("span", "A base model"),
      kind !== "train" && h("span.tag", `${format.capital(kind)} job`),
      badge(status, statusName(status)),
    );
  };
  return h("ul.uses", uses.map(item), hasMore && h("li.muted", "And others"));
}

function deleteButton({ id, filename }, signal, onDeleted, options) {
  const named = `“${format.shortened(filename, 80)}”`;

  async function remove() {
    const uses = `${datasetPath(id)}/uses?limit=${USES_IN_DIALOG}`;
    const { data, has_more: hasMore } = await api(uses, { signal }); // so that no dialog opens on another page
    const blocking = data.filter((use) => use.blocks_deletion);
    if (blocking.length) {
      const text = "It can be deleted once each of these has completed or been deleted.";
      return confirmed(
        `${named} is in use`,
        text,
        null,
        usesList(blocking, hasMore && data.at(-1).blocks_deletion),
      );
    }
    const text = data.length
      ? "This cannot be undone. These projects keep their results, but a clone of one will need another file."
      : "No project uses it. This cannot be undone.";
    if (
      !(await confirmed(
        `Delete ${named}?`,
        text,
        "Delete the dataset",
        data.length > 0 && usesList(data, hasMore),
      ))
    )
      return;
    await api(datasetPath(id), { method: "DELETE" });
    toast(`${named} is deleted.`);
    await onDeleted();
  }
  return button(`Delete ${filename}`, remove, { icon: "trash", bare: true, ...options });
}
