// The pieces that pages are laid out with.

import { h } from "../dom.js";
import { capital } from "../format.js";

/** The service's own sentences, where backticks mark code. */
export const prose = (text) =>
  text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

export const heading = (title, about, ...actions) =>
  h("header.heading", h("div", h("h1", title), about && h("p.muted", about)), h(".row", actions));

export const card = (title, tools, ...content) =>
  h("section.card", h("header", h("h2", title), tools && h(".row", tools)), content);

export const badge = (status, label = capital(status)) => h("span.badge", { "data-status": status }, label);

export function meter(share, label, status) {
  const attributes = { role: "progressbar", "aria-label": label, "aria-valuenow": Math.round(100 * share) };
  return h(
    ".meter",
    { ...attributes, "data-status": status },
    h("i", { style: { width: `${100 * share}%` } }),
  );
}

/** Each is [label, value, detail]. */
export const figures = (entries) =>
  h(
    "dl.figures",
    entries.map(([label, value, detail]) =>
      h("div", h("dt", label), h("dd", value), detail && h("dd.muted", detail)),
    ),
  );

/** Those with no value are left out. */
export const facts = (entries) =>
  h(
    "dl.facts",
    Object.entries(entries).map(([label, value]) => value && [h("dt", label), h("dd", value)]),
  );

/** It scrolls sideways where it is too wide, with the keyboard too. */
export function table(label, headings, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((text) => h("th", { scope: "col" }, text)),
    ),
  );
  const body = h(
    "tbody",
    rows.map((cells) =>
      h(
        "tr",
        cells.map((cell) => h("td", cell)),
      ),
    ),
  );
  return h(".scrolls", { role: "region", "aria-label": label, tabindex: 0 }, h("table", head, body));
}

export const swatch = (color) => h("i.swatch", { "data-color": color });
