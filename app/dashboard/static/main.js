// The frame around every page, and which page an address shows.

import { api, forgetDrafts, forgetKey, KEY, storedKey } from "./api.js";
import { fill, h } from "./dom.js";
import { button, link } from "./parts/buttons.js";
import { icon } from "./parts/icons.js";
import { empty, failure, skeleton } from "./parts/states.js";

// A page is a module whose default export takes { parts, query, signal }, and gives its elements.
const PAGES = [
  [/^\/$/, "projects"],
  [/^\/new$/, "new/page"],
  [/^\/projects\/([\w-]+)\/(clone|edit)$/, "new/page"],
  [/^(?:\/sweeps\/new|\/projects\/([\w-]+)\/sweep)$/, "sweeps/new"],
  [/^\/projects\/([\w-]+)(?:\/(\w+))?$/, "project/page"],
  [/^\/compare$/, "compare"],
  [/^\/datasets(?:\/([\w-]+))?$/, "datasets"],
  [/^\/sweeps$/, "sweeps/list"],
  [/^\/sweeps\/([\w-]+)$/, "sweeps/sweep"],
  [/^\/workers$/, "workers"],
  [/^\/usage$/, "usage"],
];
const THEME = "loraworks.theme";

const main = document.querySelector("main");
const keyNames = new Map();
let leaving;

async function show(name) {
  const first = !leaving;
  leaving?.abort();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close(); // it was about the page that is left
  const { signal } = (leaving = new AbortController());
  const [path, query] = (location.hash.slice(1) || "/").split("?");
  const [pattern, routed] = PAGES.find(([pattern]) => pattern.test(path)) ?? [];
  drawFrame(path, name === "sign_in");
  fill(main, skeleton());
  let content;
  try {
    const page = (name ??= routed) ? (await import(`./pages/${name}.js`)).default : missing;
    if (signal.aborted) return;
    content = await page({ parts: pattern?.exec(path).slice(1), query: new URLSearchParams(query), signal });
  } catch (error) {
    content = error.status === 404 ? missing() : failure(error);
  }
  if (signal.aborted) return;
  fill(main, content);
  document.title = [main.querySelector("h1")?.textContent, "loraworks"].filter(Boolean).join(" · ");
  scrollTo(0, 0);
  const focused = main.querySelector("[data-focus]") ?? (first ? null : main);
  focused?.focus({ preventScroll: focused.dataset.focus !== "scroll" });
  showKeyName(signal);
}

/** It is asked for after the page has loaded, so that a key which no longer works is refused only once. */
async function showKeyName(signal) {
  const secret = storedKey();
  if (!secret) return;
  if (!keyNames.has(secret)) {
    const found = await api("keys/current", { signal }).catch(() => null); // the page itself says what is wrong
    if (!found?.key || signal.aborted) return;
    keyNames.set(secret, found.key.name);
  }
  fill(document.getElementById("key-name"), keyLink());
}

function keyLink() {
  const name = keyNames.get(storedKey());
  const attributes = { href: "#/usage", title: "Your key's limits and usage" };
  return name && h("a", attributes, icon("key"), h("span.unseen", "Signed in as "), h("span.clipped", name));
}

function missing() {
  const text = "It may have been deleted, or belong to another key.";
  return h(
    ".card",
    empty("search", "There is nothing here", text, link("See the projects", "#/", { primary: true })),
  );
}

function drawFrame(path, signingIn) {
  const nav = document.querySelector("nav");
  nav.hidden = signingIn;
  const links = [...nav.children];
  const current = links.find((each) => each.hash === `#/${path.split("/")[1]}`) ?? links[0];
  for (const each of links) each.ariaCurrent = each === current ? "page" : null;
  fill(
    document.getElementById("tools"),
    h("div", { id: "key-name" }, !signingIn && keyLink()),
    button("Switch between light and dark", switchTheme, { icon: "theme", bare: true }),
    storedKey() && !signingIn && button("Sign out", signOut, { icon: "leave", bare: true }),
  );
}

function switchTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  const [usual, other] = dark ? ["dark", "light"] : ["light", "dark"];
  if ((localStorage.getItem(THEME) ?? usual) === usual) localStorage.setItem(THEME, other);
  else localStorage.removeItem(THEME);
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

function signOut() {
  leaving.abort(); // first, since a form that is left saves its draft, and needs the key to withdraw its plan
  forgetKey();
  keyNames.clear();
  show();
}

/** Another tab has changed the remembered key. Unless this one has its own, what it shows is the old key's. */
function followKey({ key, storageArea }) {
  if (key !== KEY || storageArea !== localStorage || sessionStorage.getItem(KEY)) return;
  leaving.abort();
  forgetDrafts();
  show();
}

applyTheme();
document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", () => show());
addEventListener("keyneeded", () => show("sign_in"));
addEventListener("storage", followKey);
addEventListener("signedin", () => show());
// A page may have changed the address quietly, so a link to the same one still starts it afresh.
addEventListener("click", ({ target, ctrlKey, metaKey }) => {
  if (target.closest("a")?.href === location.href && !ctrlKey && !metaKey) show();
});
show();
