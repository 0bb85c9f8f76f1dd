// Trying the draft's grader on an answer that the user types, before anything is spent.

import { api } from "../../api.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { gradeView } from "../../parts/grade.js";
import { notice } from "../../parts/states.js";
import { parsed } from "../../spec/editors/text.js";
import { jobForm, labelled, sendOnEnter } from "../../parts/job_form.js";

const [SHOWN_CELLS, SHOWN_CHARACTERS] = [4, 36];

const columnsRead = (grader = {}) => [
  ...new Set(
    [...JSON.stringify(grader).matchAll(/\{\{\s*item\.([^{}.[]*[^{}.[\s])/g)].map(([, name]) => name),
  ),
];

const readsCalls = (grader = {}) => /"type":"tool_call"|sample\.output_tools/.test(JSON.stringify(grader));

/** One of the file's first rows. Where those are not known, the columns that the grader reads are typed. */
function rowFields(rows, columns) {
  if (rows.length) {
    const starts = (cells) =>
      cells.slice(0, SHOWN_CELLS).map((cell) => format.shortened(cell, SHOWN_CHARACTERS));
    const options = rows.map(({ cells }) => h("option", starts(cells).join(" · ")));
    const list = h("select", options);
    return [labelled("Row", list), () => rows[list.selectedIndex].item];
  }
  const boxes = columns.map((name) => [name, h("input")]);
  return [
    boxes.map(([name, box]) => labelled(`The row's ${name}`, box)),
    () => Object.fromEntries(boxes.map(([name, box]) => [name, parsed(box.value)])),
  ];
}

function callFields() {
  const [name, given] = [h("input"), h("input", { placeholder: '{"seats": 2}' })];
  return [
    [labelled("The tool that it calls", name), labelled("The call's arguments", given)],
    () => (name.value.trim() ? [{ name: name.value.trim(), arguments: parsed(given.value || "{}") }] : []),
  ];
}

export function graderTrial(draft) {
  const [answer, result] = [
    h("textarea", { rows: 1, onkeydown: sendOnEnter }),
    h(".slot", { role: "status" }),
  ];
  let item, calls, graded;

  const rowsOf = ({ rows = [], items = [] } = {}) =>
    items.map((each, at) => ({ item: each, cells: rows[at] })).filter((row) => row.item);
  const row = draft.section(
    () => {
      const rows = rowsOf(draft.preview ?? {});
      return [rows, rows.length ? [] : columnsRead(draft.spec.grader)];
    },
    (rows, columns) => {
      const [fields, get] = rowFields(rows, columns);
      item = get;
      return fields;
    },
  );
  const call = draft.section(
    () => [readsCalls(draft.spec.grader)],
    (wanted) => {
      const [fields, get] = wanted ? callFields() : [null, () => []];
      calls = get;
      return fields;
    },
  );

  async function grade() {
    const { grader } = draft.spec;
    if (!grader) throw new Error("Choose a grader first.");
    fill(result);
    const body = { grader, model_sample: answer.value, item: item(), tool_calls: calls() };
    const found = await api("graders/run", { body });
    if (graded === JSON.stringify(grader))
      fill(result, found.error ? notice("bad", found.error) : h(".answer", gradeView(found)));
  }

  // A reward is not left beside a grader that did not give it.
  draft.watch(() => graded === (graded = JSON.stringify(draft.spec.grader)) || fill(result));
  return h(
    "section.members.trial",
    { "aria-label": "Try the grader" },
    h("h3", "Try the grader"),
    row,
    call,
    jobForm("Grade", labelled("An answer to grade", answer), grade),
    result,
  );
}
