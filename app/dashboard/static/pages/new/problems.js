// The service's refusal of a spec, with a way to the setting that it names.

import { button } from "../../parts/buttons.js";
import { notice } from "../../parts/states.js";

const fieldNamed = (name) =>
  [...document.querySelectorAll("main [data-setting]")].find(
    (element) => element.dataset.setting === name && !element.hidden,
  );

/** The field of a setting, or else that of the nearest group or list around it. */
function nearestField(name) {
  // An error about a missing file names its path, where the form has a place to drop it.
  const found = fieldNamed(name.replace(/(\.\d+\.)path$/, "$1id")) ?? fieldNamed(name);
  return found ?? (name.includes(".") ? nearestField(name.slice(0, name.lastIndexOf("."))) : undefined);
}

/** What is folded makes its content when it gets a `reveal` event, so the way down is taken in turns. */
function reveal(name) {
  let field;
  for (let nearer; (nearer = nearestField(name)) !== field;) {
    field = nearer;
    const folded = field.dataset.setting === name ? ":scope > .members" : ".members";
    (field.querySelector(folded) ?? field).dispatchEvent(new Event("reveal", { bubbles: true }));
  }
  for (let parent = field; parent; parent = parent.parentElement)
    if (parent.matches("details")) parent.open = true;
  field.scrollIntoView({ block: "center" });
  [...field.querySelectorAll("input, select, textarea, button")]
    .find((each) => each.checkVisibility())
    ?.focus();
}

export function problem(error, retry) {
  // An error about the data names the setting that mends it in its words, such as "Set columns.prompt".
  const named = [...error.message.matchAll(/\b(?:[a-z0-9]+[_.])+[a-z]+\b/g)].map(([word]) => word);
  const isSetting = (word) => fieldNamed(word) || (word.startsWith(`${error.param}.`) && nearestField(word));
  const name =
    error.status === 422 &&
    [...named.filter(isSetting), error.param].find((each) => each && nearestField(each));
  const action = name
    ? button(`Go to ${name}`, () => reveal(name), { small: true })
    : retry && button("Try again", retry, { small: true });
  return notice("bad", error.message, action);
}
