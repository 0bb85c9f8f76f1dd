// Buttons. One whose action takes time shows that it is busy, and says so if the action fails.

import { h } from "../dom.js";
import { icon } from "./icons.js";

function control(tag, label, { icon: name, primary, danger, bare, small, ...attributes }) {
  const looks = Object.entries({ primary, danger, bare, small }).filter(([, on]) => on);
  const named = bare && { "aria-label": label, title: label };
  const selector = [tag, "button", ...looks.map(([look]) => look)].join(".");
  return h(selector, { ...named, ...attributes }, name && icon(name), !bare && label);
}

export const link = (label, href, options) => control("a", label, { href, ...options });

export function button(label, action, options) {
  const element = control("button", label, { type: "button", ...options });
  element.addEventListener("click", async () => {
    if (element.ariaBusy || element.ariaDisabled === "true") return;
    element.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      if (error.name !== "AbortError") toast(error.message, "bad");
    } finally {
      element.ariaBusy = null;
    }
  });
  return element;
}

export function toast(message, tone = "good") {
  const element = h(`.toast.${tone}`, icon(tone === "good" ? "check" : "alert"), h("span", message));
  element.append(button("Dismiss", () => element.remove(), { icon: "close", bare: true, small: true }));
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), tone === "good" ? 3000 : 15_000);
}

/** Whether the user agreed. Without a `label` there is nothing to agree to. `details` follow the text. */
export function confirmed(title, text, label, ...details) {
  const dialog = h("dialog.card", { "aria-label": title }, h("h2", title), h("p.muted", text), details);
  const choices = [
    button(label ? "Keep it" : "Close", () => dialog.close(), { autofocus: true }),
    label && button(label, () => dialog.close("yes"), { danger: true }),
  ];
  dialog.append(h(".row.end", choices));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
