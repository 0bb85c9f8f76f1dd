// The frame around every page, and which page an address shows.

import { storeKey, storedKey } from "./api.js";
import { fill, h } from "./dom.js";
import { button, link } from "./parts/buttons.js";
import { empty, failure, skeleton } from "./parts/states.js";

// A page is a module whose default export takes { parts, query, signal }, and gives its elements.
const PAGES = [
  [/^\/$/, "projects"],
  [/^\/new$/, "new/page"],
  [/^\/projects\/([\w-]+)\/(clone|edit)$/, "new/page"],
  [/^\/projects\/([\w-]+)(?:\/(\w+))?$/, "project/page"],
  [/^\/compare$/, "compare"],
  [/^\/sweeps(?:\/([\w-]+))?$/, "sweeps"],
  [/^\/workers$/, "workers"],
  [/^\/usage$/, "usage"],
];
const THEME = "loraworks.theme";

const main = document.querySelector("main");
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
  (main.querySelector("[data-focus]") ?? (first ? null : main))?.focus({ preventScroll: true });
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
  storeKey(null);
  show();
}

applyTheme();
document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", () => show());
addEventListener("keyneeded", () => show("sign_in"));
addEventListener("signedin", () => show());
// A page may have changed the address quietly, so a link to the same one still starts it afresh.
addEventListener("click", ({ target, ctrlKey, metaKey }) => {
  if (target.closest("a")?.href === location.href && !ctrlKey && !metaKey) show();
});
show();
