// Choosing the data: a dropped file, or an earlier upload.

import { api, upload } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { meter } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { icon } from "../../parts/icons.js";
import { notice } from "../../parts/states.js";

/** `uploads` are the caller's latest. */
export function datasetPicker(draft, uploads, signal) {
  const [element, problem] = [h(".stack", { tabindex: -1 }), h(".slot")];
  let sending;

  async function send(files) {
    if (!files.length) return;
    if (files.length > 1)
      return fill(problem, notice("bad", "Drop one file. Several can go together in a zip."));
    sending?.abort();
    const [mine, [file], bar] = [(sending = new AbortController()), files, h("div", meter(0, "Upload"))];
    fill(problem);
    fill(
      element,
      chosen(
        file.name,
        bar,
        button("Stop the upload", () => mine.abort(), { icon: "close", bare: true }),
      ),
    );
    try {
      const made = await upload(
        file,
        (share) => fill(bar, meter(share, "Upload")),
        AbortSignal.any([signal, mine.signal]),
      );
      uploads.unshift(made);
      choose(made);
    } catch (error) {
      if (error.name !== "AbortError") fill(problem, notice("bad", error.message));
    }
    if (sending === mine) draw();
  }

  let suggested;
  function choose({ id, filename }) {
    if (draft.get("name") === suggested)
      draft.set("name", (suggested = filename.replace(/(.)\.\w+(\.gz)?$/, "$1")));
    draft.set("dataset_id", id);
    element.focus({ preventScroll: true });
  }

  function draw() {
    const [name, value] = [draft.source, draft.spec[draft.source]];
    if (!name) return fill(element, dropZone(send), uploads.length > 0 && earlier(uploads, choose));
    const known = uploads.find((each) => each.id === value);
    if (!known && name === "dataset_id") {
      api(`datasets/${encodeURIComponent(value)}`, { signal }).then(
        (found) => uploads.push(found) && draw(),
        (error) => signal.aborted || fill(problem, notice("bad", error.message)),
      );
    }
    const remove = () => {
      draft.set(name, undefined);
      fill(problem);
      element.querySelector("input").focus();
    };
    const about = h(
      "p.muted",
      known ? `${format.bytes(known.size_bytes)}, uploaded ${format.ago(known.created_at)}` : name,
    );
    fill(
      element,
      chosen(
        known?.filename ?? format.setting(value),
        about,
        button("Use other data", remove, { icon: "close", bare: true }),
      ),
    );
  }

  // The whole page takes a drop, since a near miss would make the browser open the file instead.
  for (const type of ["dragover", "dragleave", "drop"]) {
    const listener = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      element.classList.toggle("over", type === "dragover");
      if (type === "drop") send(event.dataTransfer.files);
    };
    addEventListener(type, listener, { signal });
  }
  let drawn = null;
  draft.watch(() => drawn !== (drawn = JSON.stringify(draft.spec[draft.source])) && draw());
  return [element, problem];
}

const chosen = (name, about, action) =>
  h(".chosen", icon("file"), h("div", h("b.clipped", name), about), action);

function dropZone(send) {
  return h(
    "label.drop",
    h("input.unseen", { type: "file", onchange: ({ target }) => send([...target.files]) }),
    icon("upload"),
    h("b", "Drop a file here, or ", h("u", "browse")),
    h("span.muted", "CSV, Excel, JSONL, Parquet or text, or a zip of pictures"),
  );
}

function earlier(uploads, choose) {
  const label = "Or use an earlier upload";
  const options = uploads.map((each) =>
    h("option", `${each.filename} (${format.bytes(each.size_bytes)}, ${format.ago(each.created_at)})`),
  );
  const list = h(
    "select",
    { "aria-label": label, onchange: () => (use.disabled = !list.selectedIndex) },
    h("option", label),
    options,
  );
  const use = button("Use", () => choose(uploads[list.selectedIndex - 1]), { disabled: true });
  return h(".joined", list, use);
}
