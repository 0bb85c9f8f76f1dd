// How a model's answer is shown: its text, its reasoning and its tool calls.

import { h } from "../../dom.js";

// A thinking model's reasoning, which is folded away until it is asked for.
export const reasoning = (text) =>
  h("details.reasoning", h("summary.muted", "Reasoning"), h("p.muted", text));

export const answer = (title, text, tuned, thought) =>
  h(tuned ? ".answer.tuned" : ".answer", h("h3", title), thought && reasoning(thought), h("p", text));

/** A label such as `card_not_working`, which may wrap after each underscore. */
export const breakable = (text) => text.split(/(?<=_)/).flatMap((part, at) => [at > 0 && h("wbr"), part]);

/** As `book(seats: 2)`. Chat gives the arguments as JSON text, and an evaluation's rows as an object. */
export function callText({ name, arguments: given }) {
  const entries = Object.entries(typeof given === "string" ? JSON.parse(given) : given);
  return `${name}(${entries.map(([key, value]) => `${key}: ${JSON.stringify(value)}`).join(", ")})`;
}
