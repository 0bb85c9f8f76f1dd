// A GRPO run's own answers to one prompt of each step, with their rewards.

import { api, projectPath } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { gradeView } from "../../parts/grade.js";
import { notice } from "../../parts/states.js";
import { reasoning } from "./answers.js";

// A step's answers may be stored a little after its metrics, so a few earlier steps are asked for too.
const LOOKED_BACK = 5;

/** It opens at the latest step, and stays there while it is read. */
export function gradedAnswers(run) {
  const body = h(".stack");
  const box = h("input", { type: "number", min: 1, onchange: () => show(box.valueAsNumber || 1) });
  const lastStep = () => run.series?.reward?.steps.at(-1) ?? 0;
  let [shown, asked] = [null, null];

  async function show(wanted) {
    const step = Math.max(1, Math.min(Math.round(wanted), lastStep()));
    const after = Math.max(0, step - LOOKED_BACK);
    const query = new URLSearchParams({ after, limit: step - after });
    const mine = (asked = api(`${projectPath(run.id, "graded-answers")}?${query}`, { signal: run.signal }));
    const { data, error } = await mine.catch((error) => ({ error }));
    if (mine !== asked) return;
    asked = null;
    if (error) return fill(body, notice("bad", error.message));
    const group = data.findLast((each) => each.step <= step);
    box.value = shown = group?.step ?? null;
    fill(body, group ? groupView(group) : h("p.muted", "No answers have been stored for this step yet."));
  }

  const tools = [
    button("Earlier step", () => show(shown - 1), { icon: "back", bare: true, small: true }),
    h("label.check.step-number", "Step", box),
    button("Later step", () => show(shown + 1), { icon: "next", bare: true, small: true }),
    button("Latest", () => show(lastStep()), { small: true }),
  ];
  const element = card("Graded answers", tools, body);
  run.watch(["curves", "files"], () => {
    element.hidden = !lastStep();
    if (lastStep() && !asked && (shown === null || shown > lastStep())) show(lastStep());
  });
  return element;
}

function groupView({ dataset, row, prompt, answers }) {
  const allEqual = answers.every(({ advantage }) => advantage === 0);
  return [
    h(
      "figure.sample",
      h("figcaption", `${dataset}, row ${format.count(row + 1)}`),
      h("pre", { tabindex: 0 }, prompt),
    ),
    allEqual && h("p.muted", "All answers to this prompt got the same reward, so none was favoured."),
    h(".graded", answers.map(answerView)),
  ];
}

function answerView({ text, reasoning: thought, advantage, tokens, truncated, ...grade }) {
  const [reward, reason] = gradeView(grade);
  const effect = advantage !== 0 && `Made ${advantage > 0 ? "more" : "less"} likely`;
  const about = [effect, format.counted(tokens, "token"), truncated && "cut off at the limit"];
  return h(
    advantage > 0 ? ".answer.tuned" : ".answer",
    reward,
    thought && reasoning(thought),
    h("p", text || "(nothing)"),
    reason,
    h("p.hint", about.filter(Boolean).join(" · ")),
  );
}
