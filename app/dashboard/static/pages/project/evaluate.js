// Starting an evaluation of a completed project on a file, which gives its wrong rows and its scores by class.

import { fill, h } from "../../dom.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { jobForm, labelled } from "../../parts/job_form.js";
import { notice } from "../../parts/states.js";
import { labelled as settingField } from "../../spec/fields.js";
import { chosenIn, settingAt, specSettings } from "../../spec/schema.js";
import { fileChoice, inputParts } from "./file_choice.js";
import { jobList } from "./jobs.js";

const NAME_LENGTH = 100;

const graderOf = ({ grader, evaluations = [] }) => grader ?? evaluations.find((each) => each.grader)?.grader;

/** An element that edits a grader, which starts as the project's, with functions that show it and give it. */
function graderChoice(project) {
  const element = h(".fields", { hidden: true });
  let grader, editor, file, opened;
  const show = () => editor?.show(grader, file);

  async function open(resources) {
    const settings = await specSettings();
    grader = graderOf(chosenIn(project, settings));
    const description = "It scores the model's answer to each row.";
    const setting = { ...settingAt(settings, "evaluations.0.grader"), description, required: true };
    const change = (value) => {
      grader = value;
      show();
    };
    editor = settingField(setting, change, resources, "Grader");
    fill(element, editor.element);
    show();
  }

  function draw(resources, id) {
    file = id && { id };
    if (!element.hidden)
      opened ??= open(resources).catch((error) => fill(element, notice("bad", error.message)));
    show();
  }

  async function chosen() {
    await opened;
    if (!grader) throw new Error("Choose a grader first.");
    return grader;
  }
  return [element, draw, chosen];
}

/** What this model can be measured by, the likeliest first: each is a title, and part of an evaluation. */
function measuresOf({ project, description, documents: { report } }) {
  const byHead = description.heads
    .filter(({ labels }) => labels.length)
    // A head that training inferred is not among the project's settings, and needs no naming.
    .map(({ settings: { name } }) => [
      description.heads.length > 1 ? `The labels of ${name}` : "The labels",
      { kind: "classification", head: project.heads.length ? name : undefined },
    ]);
  if (!report?.writes_text || byHead.length) return byHead;
  const ofAnswers = [
    ["Whether it gives the exact answer", { kind: "exact_match" }],
    ["Whether it picks the right one of a few answers", { kind: "classification" }],
    ["Whether it picks the right one of a row's choices", { kind: "multiple_choice" }],
  ];
  const graded = [["The reward from a grader", { kind: "grader" }]];
  const hasGrader = Boolean(graderOf(project));
  return [
    ...(hasGrader ? graded : []),
    ...(description.tool_context ? [["Whether it makes the right tool calls", { kind: "tool_call" }]] : []),
    ...(description.chat ? ofAnswers : []),
    ["How well it predicts the text (perplexity)", { kind: "perplexity" }],
    ...(hasGrader ? [] : graded),
  ];
}

/** An evaluation's name has only letters, digits, _ and -, and starts with neither of the last two. */
const nameFrom = (...words) =>
  words
    .filter(Boolean)
    .join("-")
    .replace(/[^\w-]+/g, "_")
    .replace(/^[_-]+/, "")
    .slice(0, NAME_LENGTH) || undefined;

export function evaluateCard(run) {
  const measures = measuresOf(run);
  if (!measures.length) return null;
  const { chat, heads } = run.description;
  const measure = h(
    "select",
    { onchange: follow },
    measures.map(([title]) => h("option", title)),
  );
  const asked = () => measures[measure.selectedIndex][1];
  const isGraded = () => asked().kind === "grader";
  function parts() {
    if (isGraded()) return { prompt: "Prompt" }; // a grader names the column of right answers itself
    return chat && !heads.length ? { prompt: "Prompt", completion: "Answer" } : inputParts(run.description);
  }
  const [graderField, drawGrader, chosenGrader] = graderChoice(run.project);
  const [file, chosen, drawFile] = fileChoice(run, parts, drawGrader);

  function follow() {
    graderField.hidden = !isGraded();
    drawFile();
  }

  async function start({ filename, ...source }) {
    const name = nameFrom(filename?.replace(/\.\w+$/, ""), heads.length > 1 && asked().head);
    const grader = isGraded() ? await chosenGrader() : undefined;
    return run.startJob("evaluations", { evaluations: [{ ...asked(), ...source, name, grader }] });
  }

  follow();
  const { eval_dataset_id: id, eval_dataset_path: path } = run.project;
  const onHeldOut =
    (id || path) && button("Use the held-out file", () => start({ filename: "held-out", id, path }));
  return card(
    "Evaluate on a file",
    h("span.muted", "Its rows need the right answers, and should not have been trained on."),
    file,
    labelled("What to measure", measure),
    graderField,
    jobForm("Evaluate", [onHeldOut], () => start(chosen())),
    jobList(run, ({ kind, status }) => kind === "evaluate" && status !== "completed"),
  );
}
