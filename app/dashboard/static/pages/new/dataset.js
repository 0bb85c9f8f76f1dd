// Choosing the training data: one file, or a mix of several.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { button, toast } from "../../parts/buttons.js";
import { previewTable } from "../../parts/preview.js";
import { notice, waiting } from "../../parts/states.js";
import { chosenFile, takeDrops, uploadEditor } from "../../spec/editors/upload.js";
import { field } from "../../spec/fields.js";
import { columnRoles } from "./goal.js";
import { problem } from "./problems.js";

const nameFrom = (file) => file?.filename.replace(/(.)\.\w+(\.gz)?$/, "$1");

/** The changes that make an upload the training file. The project takes its name, unless it has one of its own. */
export function withTrainingFile({ spec, view }, resources, id) {
  const name = id && (spec.name ?? view.named) === view.named && nameFrom(resources.uploaded(id).found);
  return [
    { dataset_id: id, ...(name && { name }) },
    { header: true, ...(name && { named: name }) },
  ];
}

export function datasetPicker(draft, settings, signal) {
  const invitation = [
    h("b", "Drop a file here, or ", h("u", "browse")),
    h("span.muted", "CSV, Excel, JSONL, Parquet or text, or a zip with pictures"),
  ];
  const choose = (id) => draft.update(...withTrainingFile(draft, draft.resources, id));
  const file = uploadEditor(settings.dataset_id, choose, draft.resources, invitation);
  const single = h(".training-file", { "data-setting": "dataset_id" }, file.element);
  draft.watch(() => {
    single.hidden = ![undefined, "dataset_id"].includes(draft.source);
    file.show(draft.spec.dataset_id);
  });

  // A near miss would make the browser open the file. It counts as the training file only if there is none yet.
  const onStray = (files) =>
    draft.source ? toast("Drop the file on the field that it is for.", "bad") : file.send(files);
  takeDrops(window, onStray, { lit: null, signal });

  return [
    single,
    draft.section(
      () => [draft.source],
      (source) => otherSource(draft, settings, source),
    ),
    draft.section(
      () => {
        const { found, error } = draft.file ? draft.resources.preview(draft.file) : {};
        const fault = error && error.status !== 404 && { ...error, message: error.message };
        return [found, fault, draft.isReading, columnRoles(draft)];
      },
      (preview, error, isLoading, roles) => [
        isLoading && waiting("Reading the first rows."),
        error && problem(error, () => draft.resources.retry()),
        preview && previewTable(preview, roles),
        preview?.problem && notice("warn", preview.problem),
      ],
    ),
    draft.section(
      () => [draft.source, draft.file && draft.resources.uploaded(draft.file.id).found],
      (source, upload) => upload && tools(draft, source, upload),
    ),
  ];
}

function otherSource(draft, settings, source) {
  if (source === "datasets") {
    const description = "Without weights, each file counts by its number of rows.";
    return field({ ...settings.datasets, description }, draft, { label: "Files to mix" });
  }
  if (!source || source === "dataset_id") return null;
  const [name, about] = [h("span"), h("p.muted", source === "dataset_name" ? "On the hub" : "On the server")];
  draft.watch(() => (name.textContent = format.setting(draft.spec[source])));
  return chosenFile(
    name,
    about,
    button("Use other data", () => draft.set(source, undefined), { icon: "close", bare: true }),
  );
}

function tools(draft, source, { id, filename }) {
  const onchange = () => draft.update({}, { header: !box.checked });
  const box = h("input", { type: "checkbox", checked: !draft.view.header, onchange });
  const isTable = /\.(csv|tsv|tab|xlsx)(\.gz)?$/i.test(filename);
  function mix() {
    draft.set("datasets", [{ id }]);
    document.querySelector('[aria-label="Add to datasets"]').click();
  }
  const more = button("Mix with another file", mix, { icon: "plus", small: true });
  const element = h(
    ".row.apart",
    isTable && h("label.check", box, "The first row is data, not names"),
    source === "dataset_id" && more,
  );
  draft.watch(() => (element.hidden = Boolean(draft.preview?.images)));
  return element;
}
