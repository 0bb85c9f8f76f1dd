// Asking for a key, once the service has refused to answer without one.

import { api, forgetKey, storeKey, storedKey } from "../api.js";
import { fill, h } from "../dom.js";
import { prose } from "../parts/blocks.js";
import { icon } from "../parts/icons.js";
import { notice } from "../parts/states.js";

export default function signIn() {
  const problem = h(
    ".slot",
    storedKey() && notice("warn", "Your key no longer works. Sign in with another."),
  );
  forgetKey();
  const secret = h("input", {
    id: "key",
    type: "password",
    placeholder: "lw-…",
    required: true,
    "data-focus": true,
  });
  const remember = h("input", { type: "checkbox" });

  async function onsubmit(event) {
    event.preventDefault();
    const key = secret.value.trim();
    try {
      if (!/^[!-~]+$/.test(key)) throw new Error("That is not a key. One starts with lw- and has no spaces.");
      await api("projects?limit=1", { key });
      storeKey(key, remember.checked);
      dispatchEvent(new Event("signedin"));
    } catch (error) {
      fill(problem, notice("bad", error.message));
      secret.select();
    }
  }

  return h(
    "form.card.sign-in",
    { onsubmit },
    h(".empty", icon("key"), h("h1", "Sign in"), h("p", "This service needs an API key.")),
    problem,
    h(".field", h("label", { for: "key" }, "API key"), secret),
    h("label.check", remember, "Remember it on this device"),
    h("button.button.primary", "Sign in"),
    h("p.hint", prose("Its operator makes one with `loraworks keys create NAME`.")),
  );
}
