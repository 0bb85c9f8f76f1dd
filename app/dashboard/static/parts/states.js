// What stands in for content that is missing, on its way or broken.

import { fill, h } from "../dom.js";
import { prose } from "./blocks.js";
import { button } from "./buttons.js";
import { icon } from "./icons.js";

export const empty = (picture, title, text, ...actions) =>
  h(
    ".empty",
    icon(picture),
    h("h2", title),
    h("p", prose(text)),
    actions.some(Boolean) && h(".row", actions),
  );

export const waiting = (text) => h(".waiting", { role: "status" }, h("span.spinner"), h("span", prose(text)));

export const skeleton = () =>
  h(".skeleton", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));

/** A browser does not fetch a module again once that has failed, so trying again loads the page anew. */
export function failure(error) {
  const retry = button("Try again", () => location.reload());
  return h(".card", { role: "alert" }, empty("alert", "This could not be loaded", error.message, retry));
}

/** The tone is good, bad, warn or info. */
export function notice(tone, text, ...actions) {
  const picture = icon({ good: "check", info: "info" }[tone] ?? "alert");
  return h(
    `.notice.${tone}`,
    { role: tone === "bad" && "alert" },
    picture,
    h("div", h("p", prose(text)), actions),
  );
}

/** An element, and the function that shows in it why a page is not being kept up to date. */
export function linkNotice() {
  const element = h(".slot", { role: "status" });
  const text = (error) =>
    error.status === 404
      ? "This has been deleted."
      : `Not up to date. ${error.status >= 0 ? error.message : ""}`;
  return [element, (error) => fill(element, error && notice("warn", text(error)))];
}
