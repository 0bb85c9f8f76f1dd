// The settings: a few that most people want, and all the others folded away, with a search.

import { fill, h } from "../../dom.js";
import { icon } from "../../parts/icons.js";
import { field } from "../../spec/fields.js";
import { wordsInside } from "../../spec/schema.js";
import { GOALS } from "./goals.js";

const USUAL = { num_epochs: "Epochs", max_steps: "Or a number of steps" };
const ONLY_ELSEWHERE = ["name", "base_model", "dataset_id"];
// What people search for, and what the descriptions call it.
const SYNONYMS = {
  validation: "held-out",
  val: "held-out",
  test: "evaluation",
  accuracy: "evaluation",
  lr: "learning rate",
  picture: "image",
  class: "label",
};

export function settingsForm(draft, settings) {
  const usual = (labels) =>
    h(
      ".fields",
      Object.entries(labels).map(([name, label]) => field(settings[name], draft, { label })),
    );
  const rest = Object.values(settings).filter(({ name }) => !ONLY_ELSEWHERE.includes(name));
  return [
    field(settings.name, draft, { label: "Name" }),
    usual(USUAL),
    draft.section(
      () => [(GOALS[draft.view.goal] ?? GOALS.answer).usual],
      (labels) => labels && usual(labels),
    ),
    h("details.advanced", h("summary", "Advanced settings", changes(draft, rest)), searchable(draft, rest)),
  ];
}

function searchable(draft, settings) {
  const fields = new Map(settings.map((setting) => [setting, field(setting, draft)]));
  const grids = [...Map.groupBy(settings, ({ group }) => group)].map(([title, members]) => {
    return { title, members, grid: h(".fields") };
  });
  const groups = h(
    "div",
    grids.map(({ title, members, grid }) =>
      h("details.group", h("summary", title, changes(draft, members)), grid),
    ),
  );
  const [results, none] = [h(".fields.results"), h("p.muted", { role: "status" })];

  function search() {
    const words = box.value
      .toLowerCase()
      .split(/[\s_]+/)
      .filter(Boolean);
    const scored = words.length ? settings.map((setting) => [setting, relevance(setting, words)]) : [];
    const found = scored.filter(([, score]) => score).sort(([, one], [, other]) => other - one);
    for (const { members, grid } of grids)
      fill(
        grid,
        members.map((each) => fields.get(each)),
      );
    fill(
      results,
      found.map(([setting]) => fields.get(setting)),
    );
    groups.hidden = words.length > 0;
    none.textContent = words.length && !found.length ? "No setting has those words in it." : "";
  }

  const label = "Find a setting";
  const box = h("input", { type: "search", placeholder: label, "aria-label": label, oninput: search });
  groups.addEventListener("reveal", () => {
    box.value = "";
    search();
  });
  search();
  return [h(".search", icon("search"), box), groups, results, none];
}

/** 0 unless each word starts one in the setting. Its name counts most, then its description, then its parts. */
function relevance(setting, words) {
  const plain = (text) => ` ${text.toLowerCase().replace(/[^a-z0-9]+/g, " ")}`;
  const places = [
    [8, setting.name],
    [4, setting.description],
    [1, wordsInside(setting).join(" ")],
  ].map(([weight, text]) => [weight, plain(text)]);
  const score = (word) =>
    places.reduce((sum, [weight, text]) => sum + weight * text.includes(plain(word)), 0);
  const scores = words.map(
    (word) => 2 * score(word) + (Object.hasOwn(SYNONYMS, word) ? score(SYNONYMS[word]) : 0),
  );
  const isExact = setting.name === words.join("_");
  return scores.every(Boolean) ? scores.reduce((sum, each) => sum + each, 100 * isExact) : 0;
}

function changes(draft, members) {
  const tag = h("span.tag");
  draft.watch(() => {
    const names = members
      .map(({ name }) => name)
      .filter((name) => name in draft.spec && name !== draft.source);
    Object.assign(tag, {
      hidden: !names.length,
      textContent: `${names.length} changed`,
      title: names.join(", "),
    });
  });
  return tag;
}
