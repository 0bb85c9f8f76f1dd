// Keeping an unfinished form for each address and each key, until the tab closes or the key is forgotten.

import { DRAFTS, storedKey } from "../../api.js";
import { same } from "../../spec/schema.js";

const hashOf = (text) =>
  [...text].reduce((hash, letter) => (31 * hash + letter.codePointAt(0)) % 1_000_003, 0);

/** `start` is the spec that the form opens with. A draft that began from another one is out of date. */
export function savedDraft(start) {
  const name = `${DRAFTS}.${hashOf(storedKey() ?? "")}${location.hash}`;
  const stored = JSON.parse(sessionStorage.getItem(name));
  let isOver = false;
  return {
    found: stored && same(stored.start, start) ? stored : null,
    save({ spec, view }) {
      if (isOver || (same(spec, start) && !view.own)) return sessionStorage.removeItem(name);
      try {
        sessionStorage.setItem(name, JSON.stringify({ start, spec, view }));
      } catch {
        // The browser's storage is full, which must not stop the form.
      }
    },
    discard() {
      isOver = true;
      sessionStorage.removeItem(name);
    },
  };
}
