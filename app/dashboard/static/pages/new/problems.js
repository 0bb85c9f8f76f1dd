// The service's refusal of a spec, with a way to the setting that it names.

import { button } from "../../parts/buttons.js";
import { notice } from "../../parts/states.js";

function controlFor(param) {
  const controls = [...document.querySelectorAll("main .field [name]")];
  const [top] = param.split(".");
  return (
    controls.find(({ name }) => name === param) ?? controls.find(({ name }) => name.split(".")[0] === top)
  );
}

function reveal(control) {
  for (let parent = control; parent; parent = parent.parentElement) {
    parent.hidden = false;
    if (parent.matches("details")) parent.open = true;
  }
  control.scrollIntoView({ block: "center" });
  control.focus();
}

export function problem(error, retry) {
  // An error about the data names the setting that mends it in its words, such as "Set columns.prompt".
  const named = [...error.message.matchAll(/\b(?:[a-z]+[_.])+[a-z]+\b/g)].map(([word]) => word);
  const param = [...named.filter((word) => controlFor(word)?.name === word), error.param].find(Boolean);
  const control = error.status === 422 && param && controlFor(param);
  const action = control
    ? button(`Go to ${control.name}`, () => reveal(control), { small: true })
    : retry && button("Try again", retry, { small: true });
  return notice("bad", error.message, action);
}
