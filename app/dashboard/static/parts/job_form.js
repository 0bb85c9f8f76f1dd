// The few controls that start something, with the service's refusal under them.

import { fill, h, uniqueId } from "../dom.js";
import { notice } from "./states.js";

export function labelled(label, control) {
  control.id = uniqueId();
  return h(".field", h("label", { for: control.id }, label), control);
}

/** `start` is called when the button with this label is pressed. What it throws is shown until the next try. */
export function jobForm(label, fields, start) {
  const [send, problem] = [h("button.button.primary", label), h(".slot")];

  async function onsubmit(event) {
    event.preventDefault();
    if (send.ariaBusy) return;
    send.ariaBusy = "true";
    fill(problem);
    try {
      await start();
    } catch (error) {
      if (error.name !== "AbortError") fill(problem, notice("bad", error.message));
    }
    send.ariaBusy = null;
  }
  return h("form.stack", { onsubmit }, h(".job-fields", fields, send), problem);
}

/** Enter sends the form that a text area is in, and Shift+Enter starts a new line. */
export function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}
