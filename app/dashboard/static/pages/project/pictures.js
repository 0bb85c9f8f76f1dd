// An image job's sample pictures: a strip for each prompt, from before training to now.

import { artifactPath, request } from "../../api.js";
import { h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";

export function pictures(run) {
  const [element, addresses] = [h(".slot"), new Map()];

  // An image element cannot send a key, so each is fetched, once it is in sight.
  async function fetched(path) {
    const response = await request(artifactPath(run.id, path), { signal: run.signal });
    const address = URL.createObjectURL(new Blob([await response.blob()], { type: "image/png" }));
    run.signal.addEventListener("abort", () => URL.revokeObjectURL(address));
    return address;
  }

  const sighted = new IntersectionObserver((entries) => {
    for (const { target: image } of entries.filter((entry) => entry.isIntersecting)) {
      const { path } = image.dataset;
      sighted.unobserve(image);
      if (!addresses.has(path)) addresses.set(path, fetched(path));
      addresses.get(path).then(
        (address) => (image.src = address),
        () => addresses.delete(path),
      );
    }
  });

  function picture({ step, prompt, path }) {
    const caption = step ? `Step ${format.count(step)}` : "Before training";
    const image = h("img", { alt: `${prompt}. ${caption}`, "data-path": path });
    sighted.observe(image);
    return h(
      "figure",
      h("button", { type: "button", onclick: () => enlarge(image) }, image),
      h("figcaption", caption),
    );
  }

  const draw = redrawer(element, (samples) => {
    const strips = [...Map.groupBy(samples, ({ path }) => path.split("/").at(-1)).values()];
    const shown = strips.map((strip) =>
      h(".stack", h("p.prompt", strip[0].prompt), h(".strip", strip.map(picture))),
    );
    return samples.length > 0 && card("Sample pictures", null, shown);
  });
  run.watch(["files"], () =>
    draw((run.documents.pictures?.samples ?? []).filter(({ path }) => run.has(path))),
  );
  return element;
}

function enlarge({ src, alt }) {
  const dialog = h("dialog.card.enlarged", { "aria-label": alt, onclose: () => dialog.remove() });
  const close = button("Close", () => dialog.close(), { icon: "close", bare: true });
  dialog.append(h("header", h("p", alt), close), h("img", { src, alt }));
  document.body.append(dialog);
  dialog.showModal();
}
