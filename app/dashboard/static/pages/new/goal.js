// Choosing what the file should teach, and which of its columns is what.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { instructionIn } from "../../parts/instruction.js";
import { field } from "../../spec/fields.js";
import { settingAt } from "../../spec/schema.js";
import { firstGoal, goalIn, GOALS, hasPictures, modelListOf, pictureColumn } from "./goals.js";
import { graderTrial } from "./grader_trial.js";
import { instructionField, pictureAccessors } from "./instruction.js";
import { isOfOtherList, withModel } from "./models.js";
import { radioCards } from "./radio_cards.js";

const GOAL_SETTINGS = ["columns", "heads", "next_token_weight", "ignore_columns"];

// Stands in for the preview of data that has none, such as a file on the server. Any goal may then be chosen.
const UNREAD = { columns: [], parts: {}, shape: null, label_column: null, images: null };

// These parts say something about a row, and the service still finds the others by itself.
const FLAGS = ["columns.label", "columns.train_if"];

const shownWith = (goal) =>
  Object.keys({ ...goal?.fields, ...goal?.modelFields, ...goal?.usual }).filter(
    (name) => !name.includes("."),
  );

/** The columns that a spec names, each with the setting that does. */
export const namedColumns = ({ columns = {}, heads = [] }) => [
  ...Object.entries(columns).map(([part, column]) => [`columns.${part}`, column]),
  ...heads.map(({ column }, at) => [`heads.${at}.column`, column]),
];

/** The columns that the service finds by itself, if the draft's goal reads the file in that way. */
function detectedColumns({ preview, view, spec }) {
  const goal = GOALS[view.goal];
  if (!preview || !goal || !Object.keys(goal.columns).length) return {};
  if (namedColumns({ columns: goal.start(preview, spec).columns }).some(([name]) => !FLAGS.includes(name)))
    return {};
  const parts = Object.entries(preview.parts).filter(([part]) => !(spec.heads && part === "label"));
  if (modelListOf(goal, preview) === "vision" && pictureColumn(preview) !== undefined)
    parts.unshift(["images", pictureColumn(preview)]);
  return Object.fromEntries(parts.map(([part, column]) => [`columns.${part}`, column]));
}

const labelOf = (draft, name) =>
  GOALS[draft.view.goal]?.columns[name] ??
  format.capital(name.startsWith("heads") ? "label" : name.split(".")[1].replace("images", "pictures"));

/** What each column is used as, as [column, label]. */
export function columnRoles(draft) {
  const used = { ...detectedColumns(draft), ...Object.fromEntries(namedColumns(draft.spec)) };
  if (instructionIn(draft.spec.columns) !== null) delete used["columns.prompt"];
  return Object.entries(used).map(([name, column]) => [column, labelOf(draft, name)]);
}

/** Takes away what the draft's last goal set, and gives it the settings of this one, which may be none. */
export function chooseGoal(draft, name) {
  const [old, goal] = [GOALS[draft.view.goal], GOALS[name]];
  const unused = goal ? shownWith(old).filter((each) => !shownWith(goal).includes(each)) : [];
  const changes = Object.fromEntries([...GOAL_SETTINGS, ...unused].map((each) => [each, undefined]));
  if (!goal || goal !== old) changes.objective = goal?.objective;
  if (goal && isOfOtherList(draft.spec.base_model, modelListOf(goal, draft.preview)))
    Object.assign(changes, withModel(draft.spec, undefined));
  if (goal && goal !== old) {
    const test = testAt(draft, old);
    if (draft.get(test))
      changes[test] = goal.evaluation && { kind: goal.evaluation, id: draft.get(`${test}.id`) };
  }
  draft.update(
    { ...changes, ...goal?.start(draft.preview ?? UNREAD, draft.spec) },
    { goal: name, file: draft.file },
  );
}

/** The path of the evaluation that is the goal's test file, whether or not there is one yet. */
function testAt({ spec: { evaluations = [] } }, goal) {
  const at = evaluations.findIndex(({ kind }) => kind && kind === goal?.evaluation);
  return `evaluations.${at < 0 ? evaluations.length : at}`;
}

/** Keeps the goal in step with the file. A spec that came with its file keeps its settings as they are. */
function followFile(draft) {
  const { file, preview, view, spec } = draft;
  const isSettled = view.file?.id === file?.id && view.file?.header === file?.header;
  // Only the file shows that a spec which names no column of pictures reads some.
  if (isSettled && view.goal === "answer" && hasPictures(preview) && !spec.ignore_columns)
    return draft.update({}, { goal: "see" });
  if (isSettled && view.goal) return;
  const suggested = preview && firstGoal((goal) => goal.suggests?.(preview));
  if (isSettled) {
    // With no head, labels are learnt as classes by an encoder and as answers by a decoder.
    // Whether thumbs are learnt as such depends on other settings.
    const goal = goalIn(spec) ?? (["classify", "thumbs"].includes(suggested) ? null : suggested);
    return goal && draft.update({}, { goal });
  }
  if (!preview) return;
  const named = namedColumns(spec).map(([, column]) => column);
  const isThere = (column) =>
    preview.columns.some(({ name }) => name === column || `${column}`.startsWith(`${name}.`));
  const stillFits = named.length > 0 && named.every((column) => isThere(column) || `${column}`.includes("{"));
  if (stillFits && (view.goal !== "see" || hasPictures(preview))) return draft.update({}, { file });
  const kept = GOALS[view.goal]?.takes(preview) ? view.goal : undefined;
  chooseGoal(draft, kept && !GOALS[kept].suggests ? kept : (suggested ?? kept));
}

export function goalPicker(draft, settings) {
  draft.watch(() => followFile(draft));
  const choices = draft.section(
    () => [draft.preview, Boolean(draft.source) && !draft.isReading],
    (preview, hasData) => {
      if (!hasData) return h("p.muted", "Add a file to see what it can teach.");
      const offered = Object.entries(GOALS).filter(([, goal]) => !preview || goal.takes(preview));
      const cards = offered.map(([name, { title, about }]) => ({ value: name, title, about }));
      return radioCards(
        draft,
        "Goal",
        cards,
        () => draft.view.goal,
        (name) => chooseGoal(draft, name),
      );
    },
  );
  const fields = draft.section(
    () => [draft.view.goal, detectedColumns(draft), Boolean(draft.source), draft.file, hasPictures(draft.preview)],
    (name, detected, hasData) =>
      hasData && goalFields(draft, settings, GOALS[name] ?? { columns: {} }, detected),
  );
  return [choices, fields];
}

function goalFields(draft, settings, goal, detected) {
  const known = (name) => name.split(".")[1] in settings.columns.kinds[0].properties;
  const isFound = Object.keys(detected).length > 0;
  const own = Object.keys(goal.columns).filter(
    (name) => !isFound || name in detected || !name.startsWith("columns") || FLAGS.includes(name),
  );
  const flags = [...FLAGS, "columns.images"].filter((name) => draft.get(name) !== undefined);
  const sees = modelListOf(goal, draft.preview) === "vision";
  const accessors = sees ? pictureAccessors(draft) : {};
  const columns = [...new Set([...Object.keys(detected).filter(known), ...own, ...flags])].map((name) => {
    const found = name in detected && { initial: detected[name], initialIs: "detected" };
    return field({ ...settingAt(settings, name), description: "", ...found }, draft, {
      label: labelOf(draft, name),
      ...accessors[name],
    });
  });
  const others = Object.entries(goal.fields ?? {}).map(([name, label]) =>
    field({ ...settingAt(settings, name), required: true }, draft, { label }),
  );
  const about = "Without one, part of the training data is held out (for validation).";
  const validation = field({ ...settings.eval_dataset_id, description: about }, draft, {
    label: "Validation file",
  });
  return [
    h(".fields", columns, others),
    sees && instructionField(draft),
    goal.objectives && objectivePicker(draft, goal.objectives),
    goal.fields?.grader && graderTrial(draft),
    h(".fields.paired", validation, goal.evaluation && testField(draft, settings, goal)),
  ];
}

/** `auto` comes to the first of them. */
function objectivePicker(draft, cards) {
  const chosen = () => draft.spec.objective ?? cards[0].value;
  return radioCards(draft, "Objective", cards, chosen, (name) => draft.set("objective", name));
}

function testField(draft, settings, goal) {
  const description = "The model is scored on it before and after training.";
  const at = () => testAt(draft, goal);
  return field({ ...settingAt(settings, "evaluations.0.id"), name: "test_file", description }, draft, {
    label: "Test file",
    get: () => draft.get(`${at()}.id`),
    set: (id) => draft.set(at(), id && { ...draft.get(at()), kind: goal.evaluation, path: undefined, id }),
  });
}
