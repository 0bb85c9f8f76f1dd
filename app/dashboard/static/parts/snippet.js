// Text to copy.

import { h } from "../dom.js";
import { button, toast } from "./buttons.js";

/** `text` is an element, so that it can be changed later. */
export function snippet(text) {
  async function copy() {
    getSelection().selectAllChildren(text);
    // A page that is not on HTTPS or loopback has no clipboard object.
    if (navigator.clipboard) await navigator.clipboard.writeText(text.textContent);
    else document.execCommand("copy");
    getSelection().removeAllRanges();
    toast("Copied");
  }
  return h(".snippet", text, button("Copy", copy, { icon: "copy", bare: true, small: true }));
}
