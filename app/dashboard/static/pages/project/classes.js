// A classifier's scores for each class, and the labels that it mixes up.

import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { card, meter, table } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { breakable } from "./answers.js";

const FIRST_SHOWN = 8;

export function classCards({ classes, confusions, macro_f1: macro }) {
  const scores = classes.map(({ label, support, precision, recall, f1 }) => [
    h("span.label", breakable(label)),
    h(".scored", h("b", format.percent(f1)), meter(f1, `F1 of ${label}`)),
    format.count(support),
    format.percent(precision),
    format.percent(recall),
  ]);
  const mixedUp = confusions.map(({ expected, predicted, count }) => [
    h("span.label", breakable(expected)),
    h("span.label", breakable(predicted)),
    format.count(count),
  ]);
  return h(
    ".columns.by-class",
    card(
      "Scores by class",
      h("span.muted", `The weakest first. Macro F1 is ${format.percent(macro)}.`),
      growing("Scores by class", ["Class", "F1", "Rows", "Precision", "Recall"], scores),
    ),
    card(
      "Confusions",
      null,
      mixedUp.length
        ? growing("Confusions", ["Expected", "Predicted", "Rows"], mixedUp)
        : h("p.muted", "No label was taken for another."),
    ),
  );
}

/** A table's first rows, with a button for the rest. */
function growing(label, headings, rows) {
  const element = h(".stack", { tabindex: -1 }, table(label, headings, rows.slice(0, FIRST_SHOWN)));
  const showAll = () => fill(element, table(label, headings, rows)).focus({ preventScroll: true });
  if (rows.length > FIRST_SHOWN)
    element.append(h("div", button(`Show all ${format.count(rows.length)}`, showAll, { small: true })));
  return element;
}
