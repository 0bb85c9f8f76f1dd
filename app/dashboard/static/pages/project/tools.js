// The tools that a chat offers the models: those of the training data, and any that the user describes.

import { fill, h } from "../../dom.js";
import { button } from "../../parts/buttons.js";
import { jobForm, labelled } from "../../parts/job_form.js";

const TYPES = { string: "Text", number: "Number", integer: "Whole number", boolean: "True or false" };

/** An element, and a function that gives the ticked tools in OpenAI's shape. */
export function toolBox(trained) {
  const [list, adding, offered] = [h(".tools"), h(".slot"), new Map()];

  function offer(tool) {
    const { name, description, parameters } = tool.function;
    const box = h("input", { type: "checkbox", checked: true });
    const signature = `${name}(${Object.keys(parameters?.properties ?? {}).join(", ")})`;
    const element = h("label.tool", box, h("span", h("code", signature), h("span.muted", description)));
    offered.get(name)?.element.remove();
    offered.set(name, { tool, box, element });
    list.append(element);
  }

  function open() {
    fill(
      adding,
      toolForm((tool) => {
        offer(tool);
        fill(adding, opener);
        opener.firstChild.focus();
      }),
    );
    adding.querySelector("input").focus();
  }

  const opener = h("div", button("Describe a tool", open, { icon: "plus", small: true }));
  trained.map(forChat).forEach(offer);
  const about = trained.length
    ? "These are from the training data. The models may call those that are ticked, and you play the tool."
    : "The models may call a tool that you describe, and you play the tool.";
  return [
    h(".stack", h("p.muted", about), list, fill(adding, opener)),
    () => [...offered.values()].filter(({ box }) => box.checked).map(({ tool }) => tool),
  ];
}

/** Training data may have keys that chat refuses. The others keep their order, which a template shows. */
function forChat(tool) {
  const only = (object, keys) =>
    Object.fromEntries(Object.entries(object).filter(([key]) => keys.includes(key)));
  const described = only(tool.function, ["name", "description", "parameters", "strict"]);
  return { ...only(tool, ["type", "function"]), type: "function", function: described };
}

function toolForm(add) {
  const name = h("input", {
    required: true,
    pattern: "[A-Za-z0-9_.\\-]{1,128}",
    title: "Letters, digits, _, . and -",
    placeholder: "get_weather",
  });
  const [description, rows, parameters] = [h("input"), h(".slot"), []];

  function addParameter() {
    const type = h(
      "select",
      Object.entries(TYPES).map(([value, label]) => h("option", { value }, label)),
    );
    const parameter = { name: h("input"), type, required: h("input", { type: "checkbox", checked: true }) };
    parameters.push(parameter);
    const fields = [labelled(`Argument ${parameters.length}`, parameter.name), labelled("Type", type)];
    rows.append(h(".job-fields", fields, h("label.check", parameter.required, "Required")));
    parameter.name.focus();
  }

  function submit() {
    const named = parameters
      .map((each) => ({ ...each, key: each.name.value.trim() }))
      .filter(({ key }) => key);
    const properties = Object.fromEntries(named.map(({ key, type }) => [key, { type: type.value }]));
    if (Object.keys(properties).length < named.length)
      throw new Error("Two arguments have one name. Rename one.");
    const required = named.filter((each) => each.required.checked).map(({ key }) => key);
    add({
      type: "function",
      function: {
        name: name.value,
        description: description.value.trim() || undefined,
        parameters: { type: "object", properties, required },
      },
    });
  }

  const form = jobForm("Add the tool", [button("Add an argument", addParameter, { icon: "plus" })], submit);
  form.prepend(h(".job-fields", labelled("Tool name", name), labelled("What it does", description)), rows);
  form.classList.add("members");
  return form;
}
