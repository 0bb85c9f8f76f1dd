// Choosing a file for a trained model to read, and its columns if they are not those of the training data.

import { fill, h, redrawer } from "../../dom.js";
import { columnTitle, previewTable } from "../../parts/preview.js";
import { notice, waiting } from "../../parts/states.js";
import { uploadEditor } from "../../spec/editors/upload.js";
import { Resources } from "../../spec/resources.js";
import { labelled } from "../../parts/job_form.js";

/** The parts of `columns` that a model's input has, each with its title. */
export function inputParts({ chat, heads, inputs }) {
  if (chat && heads.some(({ settings }) => ["last", "mean"].includes(settings.pooling)))
    return { prompt: "Prompt", completion: "Answer" }; // a head judges the answer too
  if (chat) return { prompt: "Prompt" };
  return inputs?.shapes.includes("sentence_pair")
    ? { text: "First text", text_pair: "Second text" }
    : { text: "Text" };
}

/**
 * `textParts` gives the parts whose columns can be chosen now. `onDraw` is given the resources and the upload's id.
 * The result is an element, a function that gives the upload's `id` and `filename` and any chosen `columns`,
 * and a function that draws it again.
 */
export function fileChoice(run, textParts, onDraw) {
  const partsOf = () => ({ ...(run.description.reads_pictures && { images: "Pictures" }), ...textParts() });
  const [upload, details] = [h("div", waiting("Loading.")), h(".slot")];
  let [resources, editor, id, columns] = [null, null, undefined, {}];

  function columnField([part, title], offered) {
    const list = h(
      "select",
      { onchange: () => (columns[part] = offered[list.selectedIndex - 1]?.name) },
      h("option", "As in the training data"),
      offered.map(({ name }) => h("option", { selected: name === columns[part] }, columnTitle(name))),
    );
    return labelled(`${title} column`, list);
  }

  /** An input of one part takes the file's only column of text, if the one that training named is missing. */
  function guessColumn(preview, [part, ...others]) {
    const named = run.description.inputs?.columns ?? {};
    if (others.length || typeof named[part] !== "string" || named[part].includes("{")) return;
    const isThere = ({ name }) => `${named[part]}.`.toLowerCase().startsWith(`${name}.`.toLowerCase());
    const texts = preview.columns.filter(
      ({ name, content }) => content === "text" && !Object.values(named).includes(name),
    );
    if (texts.length === 1 && !preview.columns.some(isThere)) columns[part] ??= texts[0].name;
  }

  const drawDetails = redrawer(details, (_, preview, problem, parts) => {
    if (problem) return notice("warn", problem);
    if (preview) guessColumn(preview, Object.keys(parts));
    const fields = preview && Object.entries(parts).map((part) => columnField(part, preview.columns));
    return preview && [previewTable(preview), h(".job-fields", fields)];
  });

  function draw() {
    if (!editor) return;
    editor.show(id);
    const { found, error } = id ? resources.preview({ id }) : {};
    drawDetails(id, found, error?.message, partsOf());
    onDraw?.(resources, id);
  }

  function choose(chosen) {
    [id, columns] = [chosen, {}];
    draw();
  }

  Resources.load(run.signal).then(
    (loaded) => {
      resources = Object.assign(loaded, { onChange: draw });
      editor = uploadEditor(null, choose, resources);
      fill(upload, editor.element);
      draw();
    },
    (error) => fill(upload, notice("bad", error.message)),
  );

  function chosen() {
    if (resources?.sending) throw new Error("Wait until the file has been uploaded.");
    if (!id) throw new Error("Choose a file first.");
    // Any `columns` replace all of training's, so a part that was left as it is has to be named too.
    const parts = Object.keys(partsOf());
    const named = parts.map((part) => [part, columns[part] ?? run.description.inputs?.columns?.[part]]);
    const isAnyChosen = parts.some((part) => columns[part] !== undefined);
    const filename = resources.uploaded(id).found?.filename;
    return { id, filename, columns: isAnyChosen ? Object.fromEntries(named) : undefined };
  }
  return [h(".stack", upload, details), chosen, draw];
}
