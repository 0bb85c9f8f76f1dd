// Making elements. A string only ever becomes a text node, so users' text cannot become markup.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function build(element, classes, children) {
  const [first] = children;
  const attributes = first?.constructor === Object ? children.shift() : {};
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

/** h("a.button", { href }, "Text", [more]). The attributes may be left out, and empty children are. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag || "div"), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
  return element;
}

/** A function that fills `element` only when its arguments have changed, so that focus and selection last. */
export function redrawer(element, render) {
  let drawn;
  return (...values) => {
    if (drawn !== (drawn = JSON.stringify(values))) fill(element, render(...values));
  };
}

let made = 0;
export const uniqueId = () => `id-${++made}`;
