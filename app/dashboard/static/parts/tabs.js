// Tabs that arrow keys move between. A panel is made when it is first shown, and then kept.

import { h, uniqueId } from "../dom.js";

/** `panels` has a [label, function that makes it] for each name. */
export function tabs(panels, first, onSelect = () => {}) {
  const names = Object.keys(panels);
  const [heads, bodies] = [{}, {}];
  for (const name of names) {
    const [id, panelId] = [uniqueId(), uniqueId()];
    const attributes = {
      id,
      type: "button",
      role: "tab",
      "aria-controls": panelId,
      onclick: () => select(name),
    };
    heads[name] = h("button", attributes, panels[name][0]);
    bodies[name] = h(".stack", { id: panelId, role: "tabpanel", "aria-labelledby": id });
  }

  function select(chosen) {
    for (const name of names) {
      Object.assign(heads[name], { ariaSelected: name === chosen, tabIndex: name === chosen ? 0 : -1 });
      bodies[name].hidden = name !== chosen;
    }
    if (!bodies[chosen].firstChild) bodies[chosen].append(panels[chosen][1]());
    onSelect(chosen);
  }

  function onkeydown(event) {
    const at = names.findIndex((name) => heads[name] === event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % names.length, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    select(names.at(to));
    heads[names.at(to)].focus();
  }

  const shown = names.includes(first) ? first : names[0];
  select(shown);
  const list = h(".tabs", { role: "tablist", onkeydown }, Object.values(heads));
  requestAnimationFrame(() => (list.scrollLeft = heads[shown].offsetLeft - list.clientWidth / 2));
  return h(".stack", list, Object.values(bodies));
}
