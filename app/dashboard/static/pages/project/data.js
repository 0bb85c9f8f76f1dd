// The data report that a project's job wrote.

import { h, redrawer } from "../../dom.js";
import { card } from "../../parts/blocks.js";
import { dataReportView } from "../../parts/data_report.js";
import { empty, waiting } from "../../parts/states.js";

export function data(run) {
  const element = h("div");
  const draw = redrawer(element, (loaded, report) => {
    if (report) return card("Data report", null, dataReportView(report));
    const text = "It appears once a worker has read the data.";
    return h(".card", loaded ? empty("search", "No data report yet", text) : waiting("Loading."));
  });
  run.watch(["files"], () => draw(Boolean(run.files), run.documents.data));
  return element;
}
