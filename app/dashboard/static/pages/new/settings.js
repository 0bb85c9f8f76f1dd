// The settings: a few that most people want, and all the others folded away.

import { h } from "../../dom.js";
import { icon } from "../../parts/icons.js";
import { field } from "../../spec/fields.js";

const USUAL = { name: "Name", num_epochs: "Epochs", sample_prompts: "Prompts to try before and after" };
const ELSEWHERE = [...Object.keys(USUAL), "base_model"];

export function settingsForm(draft, settings) {
  const rest = Object.values(settings).filter(({ name }) => !ELSEWHERE.includes(name));
  const fields = new Map(rest.map((setting) => [setting, field(setting, draft)]));
  const groups = [...Map.groupBy(rest, ({ group }) => group)].map(([title, members]) =>
    h(
      "details.group",
      h("summary", title, changes(draft, members)),
      h(
        ".fields",
        members.map((each) => fields.get(each)),
      ),
    ),
  );
  const none = h("p.muted", { hidden: true }, "No setting has those words in it.");

  function oninput({ target }) {
    const words = target.value
      .toLowerCase()
      .split(/[\s_]+/)
      .filter(Boolean);
    for (const element of fields.values()) {
      element.hidden = !words.every((word) => element.textContent.toLowerCase().includes(word));
    }
    for (const group of groups) {
      group.hidden = [...group.lastChild.children].every((element) => element.hidden);
      group.open = words.length > 0;
    }
    none.hidden = groups.some((group) => !group.hidden);
  }

  const search = h("input", {
    type: "search",
    placeholder: "Find a setting",
    "aria-label": "Find a setting",
    oninput,
  });
  return [
    h(
      ".fields",
      Object.entries(USUAL).map(([name, label]) => field(settings[name], draft, label)),
    ),
    h(
      "details.advanced",
      h("summary", "Advanced settings", changes(draft, rest)),
      h(".search", icon("search"), search),
      groups,
      none,
    ),
  ];
}

function changes(draft, members) {
  const tag = h("span.tag");
  draft.watch(() => {
    const count = members.filter(({ name }) => name in draft.spec && name !== draft.source).length;
    Object.assign(tag, { hidden: !count, textContent: `${count} changed` });
  });
  return tag;
}
