// Radio buttons that are drawn as cards.

import { h, uniqueId } from "../../dom.js";

/** Each of `cards` has a value, a title and a sentence about it. `get` gives the draft's present value. */
export function radioCards(draft, label, cards, get, set) {
  const name = uniqueId();
  const radios = cards.map(({ value }) => h("input", { type: "radio", name, onchange: () => set(value) }));
  let shown = null;
  draft.watch(() => {
    if (shown !== (shown = get())) radios.forEach((radio, at) => (radio.checked = cards[at].value === shown));
  });
  return h(
    ".choices",
    { role: "radiogroup", "aria-label": label },
    cards.map(({ title, about }, at) =>
      h("label.choice", radios[at], h("b.clipped", title), h("span.muted", about)),
    ),
  );
}
