// What a grader made of an answer.

import { h } from "../dom.js";
import * as format from "../format.js";

export const gradeView = ({ reward, parts = {}, reason }) => [
  h(
    ".grade",
    h("b", `Reward ${format.number(reward)}`),
    Object.entries(parts).map(([name, score]) => h("span.tag", `${name} ${format.number(score)}`)),
  ),
  reason && h("p.hint", reason),
];
