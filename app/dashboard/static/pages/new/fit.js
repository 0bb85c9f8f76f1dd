// Whether the draft fits. It is asked for, as measuring loads the model on a worker.

import { api } from "../../api.js";
import { fill, h } from "../../dom.js";
import { every } from "../../live.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { planView } from "../../parts/plan.js";
import { notice, waiting } from "../../parts/states.js";
import { problem } from "./problems.js";

const SIZES = [8, 16, 24, 48, 80];

export function fitCard(draft, signal) {
  const body = h(".stack");
  const estimates = SIZES.map((size) => h("option", { value: `${size}GiB` }, `Estimate for ${size} GiB`));
  const device = h(
    "select",
    { "aria-label": "Device", onchange: () => forget("The device has changed.") },
    h("option", { value: "" }, "Measure on a worker"),
    estimates,
  );
  const start = button("Check", check);
  let asking;

  function apply(setting, value) {
    draft.set(setting, value);
    return check();
  }

  async function check() {
    asking?.abort();
    const mine = (asking = new AbortController());
    const until = AbortSignal.any([signal, mine.signal]);
    const query = new URLSearchParams({ wait: 0, ...(device.value && { device_memory: device.value }) });

    function show(plan) {
      if (until.aborted) return;
      const doing = plan.status === "queued" ? "Waiting for a free device." : "Trying the longest examples.";
      if (plan.status !== "completed")
        return (
          body.textContent === (plan.queue_note ?? doing) || fill(body, waiting(plan.queue_note ?? doing))
        );
      const verdict = `${plan.fits ? "It fits" : "It does not fit"}${plan.estimated ? ", by an estimate" : ""}.`;
      fill(body, notice(plan.fits ? "good" : "bad", verdict), planView(plan, apply));
      mine.abort();
    }

    function fail(error) {
      if (!error || until.aborted) return;
      fill(body, problem(error, check));
      mine.abort();
    }

    fill(body, waiting("Checking the settings."));
    const plan = await api(`plans?${query}`, { body: draft.spec }).catch(fail);
    if (!plan) return;
    // Withdrawn when it is no longer wanted, so that it holds no device. If that fails, it goes in a day.
    const withdraw = () => api(`plans/${plan.id}`, { method: "DELETE" }).catch(() => {});
    if (until.aborted) return withdraw();
    until.addEventListener("abort", withdraw);
    show(plan);
    every(1, until, async () => show(await api(`plans/${plan.id}`, { signal: until })), fail);
  }

  /** A verdict holds only for the settings and the device that it was asked for. */
  function forget(why) {
    const text = asking
      ? `${why} Check again.`
      : "See the memory and the time that it will take, before you start.";
    asking?.abort();
    fill(body, h("p.muted", text));
  }

  let checked;
  draft.watch(() => {
    start.ariaDisabled = Boolean(draft.lack);
    if (checked !== (checked = JSON.stringify({ ...draft.spec, name: undefined })))
      forget("The settings have changed.");
  });
  return card("Does it fit?", [device, start], body);
}
