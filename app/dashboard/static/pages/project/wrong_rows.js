// The rows of an evaluation that the tuned model got wrong, a page at a time.

import { api, artifactPath, download, projectPath } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { gradeView } from "../../parts/grade.js";
import { notice, waiting } from "../../parts/states.js";
import { breakable, callText } from "./answers.js";

const [FIRST_PAGE, LATER_PAGES] = [8, 40];
const TITLES = { perplexity: "Hardest rows", grader: "Lowest rewards" };
const SHOWN_CHARACTERS = 300;

/** `job` is null for an evaluation that ran with training. */
export function wrongRows(run, { name, kind, job, path }) {
  // A base model has no head, so what it is scored on is only a constant guess.
  const withBase = !(kind === "classification" && run.description?.heads.length);
  const [list, end] = [h("ol.wrong-rows"), h(".slot", waiting("Loading the rows."))];

  async function load(after, limit) {
    const query = new URLSearchParams({ after, limit, ...(job && { job_id: job }) });
    const rows = projectPath(run.id, "evaluations", encodeURIComponent(name), "rows");
    const page = await api(`${rows}?${query}`, { signal: run.signal });
    // The wrong ones come first. The last of a full page only shows whether more follow.
    const wrong = page.data.filter((each) => !each.result_correct);
    const shown = wrong.slice(0, limit - 1);
    const isLast = shown.length === wrong.length && (wrong.length < page.data.length || !page.has_more);
    list.append(...shown.map((each) => row(each, withBase)));
    const more = button("Show more", () => load(shown.at(-1).id, LATER_PAGES + 1), { small: true });
    fill(
      end,
      !isLast && h("div", more),
      !list.firstChild && notice("good", "The tuned model got every row right."),
    );
  }

  load(0, FIRST_PAGE + 1).catch((error) => fill(end, notice("bad", error.message)));
  const save = button("All rows", () => download(artifactPath(run.id, path)), {
    icon: "download",
    small: true,
  });
  return card(TITLES[kind] ?? "Wrong rows", save, list, end);
}

function row(
  { place, input, expected, base, result, base_correct: wasRight, result_correct: isRight, ...graded },
  withBase,
) {
  const part = (title, value, look = "", grade = {}) =>
    value != null &&
    h(`div${look}`, h("p.hint", title), expandable(asText(value)), grade.reward != null && gradeView(grade));
  const [tuned, before] =
    isRight === null ? ["Tuned perplexity", "Base perplexity"] : [withBase ? "Tuned" : "Predicted", "Base"];
  return h(
    "li",
    part(place, input, ".input"),
    part("Expected", expected),
    part(tuned, result, isRight === false ? ".wrong" : "", {
      reward: graded.result_reward,
      reason: graded.reason,
    }),
    withBase && part(wasRight ? "Base, which was right" : before, base, "", { reward: graded.base_reward }),
  );
}

/** A text, a number, labels, a sentence pair, a conversation, or an answer with tool calls. */
function asText(value) {
  if (typeof value === "number") return format.number(value);
  if (typeof value === "string") return value.trim() || "(nothing)";
  if (Array.isArray(value)) {
    if (!value[0]?.role) return value.join(", ") || "(none)";
    const turns = value.filter(({ role }) => role !== "system");
    return turns.map((turn) => (turns.length > 1 ? `${turn.role}: ` : "") + asText(turn)).join("\n");
  }
  const calls = (value.tool_calls ?? []).map((call) => callText(call.function ?? call));
  const texts = [value.text, value.text_pair, value.content, ...calls].filter(Boolean);
  return texts.map(format.setting).join("\n");
}

function expandable(text) {
  const element = h("p", breakable(format.shortened(text, SHOWN_CHARACTERS)));
  if (element.textContent !== text)
    element.append(
      " ",
      button("Show all", () => fill(element, text), { small: true }),
    );
  return element;
}
