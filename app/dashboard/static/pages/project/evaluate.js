// Starting an evaluation of a completed project on a file, which gives its wrong rows and its scores by class.

import { h } from "../../dom.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { fileChoice, inputParts } from "./file_choice.js";
import { jobForm, labelled } from "../../parts/job_form.js";
import { jobList } from "./jobs.js";

const NAME_LENGTH = 100;

/** What this model can be measured by, the likeliest first: each is a title, and part of an evaluation. */
function measuresOf({ project, description, documents: { report } }) {
  const byHead = description.heads
    .filter(({ labels }) => labels.length)
    // A head that training inferred is not among the project's settings, and needs no naming.
    .map(({ settings: { name } }) => [
      `The labels of ${name}`,
      { kind: "classification", head: project.heads.length ? name : undefined },
    ]);
  if (!report?.writes_text || byHead.length) return byHead;
  const ofAnswers = [
    ["Whether it gives the exact answer", { kind: "exact_match" }],
    ["Whether it picks the right one of a few answers", { kind: "classification" }],
    ["Whether it picks the right one of a row's choices", { kind: "multiple_choice" }],
  ];
  return [
    ...(project.grader ? [["The reward from its grader", { kind: "grader" }]] : []),
    ...(description.tool_context ? [["Whether it makes the right tool calls", { kind: "tool_call" }]] : []),
    ...(description.chat ? ofAnswers : []),
    ["How well it predicts the text (perplexity)", { kind: "perplexity" }],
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
  const parts =
    chat && !heads.length && !run.project.grader
      ? { prompt: "Prompt", completion: "Answer" }
      : inputParts(run.description);
  const [file, chosen] = fileChoice(run, parts);
  const measure = h(
    "select",
    measures.map(([title]) => h("option", title)),
  );

  function start({ filename, ...source }) {
    const [, asked] = measures[measure.selectedIndex];
    const name = nameFrom(filename?.replace(/\.\w+$/, ""), heads.length > 1 && asked.head);
    return run.startJob("evaluations", { evaluations: [{ ...asked, ...source, name }] });
  }

  const { eval_dataset_id: id, eval_dataset_path: path } = run.project;
  const onHeldOut =
    (id || path) && button("Use the held-out file", () => start({ filename: "held-out", id, path }));
  return card(
    "Evaluate on a file",
    h("span.muted", "Its rows need the right answers, and should not have been trained on."),
    file,
    jobForm("Evaluate", [labelled("What to measure", measure), onHeldOut], () => start(chosen())),
    jobList(run, ({ kind, status }) => kind === "evaluate" && status !== "completed"),
  );
}
