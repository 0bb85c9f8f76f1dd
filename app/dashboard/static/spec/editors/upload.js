// The editor of an upload's id: a dropped file, or an earlier upload.

import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { meter } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { icon } from "../../parts/icons.js";
import { notice } from "../../parts/states.js";

export const chosenFile = (name, about, action) =>
  h(".chosen", icon("file"), h("div", h("b.clipped", name), about), action);

/** Has `target` take dropped files. A drop belongs to the innermost target, and reaches no other. */
export function takeDrops(target, onFiles, { lit = target, signal } = {}) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    const listener = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      lit?.classList.toggle("over", type === "dragover");
      if (type === "drop") onFiles([...event.dataTransfer.files]);
    };
    target.addEventListener(type, listener, { signal });
  }
}

/** `invitation` is what the empty drop zone says. The result also has `send`, which uploads a list of files. */
export function uploadEditor(
  _,
  change,
  resources,
  invitation = h("span", "Drop it here, or ", h("u", "browse")),
) {
  const [body, problem] = [h(".upload", { tabindex: -1 }), h(".slot")];
  let id, sending, drawn;

  async function send(files) {
    if (!files.length) return;
    if (files.length > 1)
      return fill(problem, notice("bad", "Drop one file. Several can go together in a zip."));
    sending?.abort();
    const [mine, [file], bar] = [(sending = new AbortController()), files, h("div", meter(0, "Upload"))];
    const stop = button("Stop the upload", () => mine.abort(), { icon: "close", bare: true });
    fill(problem);
    fill(body, chosenFile(file.name, bar, stop));
    try {
      choose((await resources.upload(file, (share) => fill(bar, meter(share, "Upload")), mine.signal)).id);
    } catch (error) {
      if (error.name !== "AbortError") fill(problem, notice("bad", error.message));
    }
    if (sending !== mine) return;
    sending = drawn = undefined;
    show(id);
  }

  function choose(chosen) {
    fill(problem);
    if (body.contains(document.activeElement)) body.focus({ preventScroll: true });
    change(chosen);
  }

  function show(value) {
    id = value;
    const { found, error } = id ? resources.uploaded(id) : {};
    const state = JSON.stringify([id, found, error?.message, id || resources.uploads.length]);
    if (sending || drawn === (drawn = state)) return;
    const remove = button("Remove the file", () => choose(undefined), { icon: "close", bare: true });
    if (found) return fill(body, chosenFile(found.filename, h("p.muted", sizeAndAge(found)), remove));
    if (id && !error) return fill(body, chosenFile("Loading", null, remove));
    const why = error?.status === 404 ? "This file has been deleted. Choose another." : error?.message;
    const gone =
      why &&
      notice(
        "warn",
        why,
        button("Leave it out", () => choose(undefined), { small: true }),
      );
    const input = h("input.unseen", { type: "file", onchange: () => send([...input.files]) });
    fill(body, gone, h("label.drop", input, icon("upload"), invitation), earlier(resources.uploads, choose));
  }

  const element = h(".stacked", body, problem);
  takeDrops(element, send);
  return { element, show, send, wide: true };
}

const sizeAndAge = (file) => `${format.bytes(file.size_bytes)}, uploaded ${format.ago(file.created_at)}`;

function earlier(uploads, choose) {
  if (!uploads.length) return null;
  const label = "Or use an earlier upload";
  const list = h(
    "select",
    { "aria-label": label, onchange: () => choose(list.value) },
    h("option", { value: "", disabled: true, selected: true }, label),
    uploads.map((each) => h("option", { value: each.id }, `${each.filename} (${sizeAndAge(each)})`)),
  );
  // A closed select changes on each arrow key, which here would choose the first file at once.
  list.onkeydown = (event) => {
    if (!event.key.startsWith("Arrow") || !list.showPicker) return;
    event.preventDefault();
    list.showPicker();
  };
  return list;
}
