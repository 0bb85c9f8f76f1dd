// The draft's data report, made again when a setting that bears on it changes.

import { api } from "../../api.js";
import { fill, h } from "../../dom.js";
import { card } from "../../parts/blocks.js";
import { dataReportView } from "../../parts/data_report.js";
import { empty, waiting } from "../../parts/states.js";
import { problem } from "./problems.js";

export function reportCard(draft, settings, signal) {
  const body = h(".stack");
  const bears = (name) => name === "base_model" || ["Data", "Images", "Loss"].includes(settings[name]?.group);
  const subject = () => JSON.stringify(Object.entries(draft.spec).filter(([name]) => bears(name)));
  let [shown, busy] = [null, false];
  let refused; // the spec, if a setting of any group may be at fault

  // One at a time: the service goes on with a report that its caller has left, and makes only a few at once.
  async function update() {
    if (draft.lack) {
      shown = null;
      return fill(
        body,
        empty("search", draft.lack, "You will see how the file is read, and which tokens are trained."),
      );
    }
    if (shown === subject() && (!refused || refused === draft.spec)) return;
    fill(body, waiting("Reading the data as the model will. The first time, that downloads its tokenizer."));
    shown = null;
    if (busy) return;
    busy = true;
    const [asked, spec] = [subject(), draft.spec];
    const [report, error] = await api("data-reports", { body: spec, signal }).then(
      (found) => [found],
      (fault) => [null, fault],
    );
    busy = false;
    if (signal.aborted) return;
    const ofAnySetting = error?.code === "invalid_spec";
    if (draft.lack || asked !== subject() || (ofAnySetting && spec !== draft.spec)) return update();
    [shown, refused] = [asked, ofAnySetting && spec];
    fill(body, report ? dataReportView(report) : problem(error, retry));
  }

  function retry() {
    shown = null;
    update();
  }

  draft.watch(update);
  return card("Data report", null, body);
}
