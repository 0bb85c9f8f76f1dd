// A list from the API as a table, which is kept up to date and grows by a page at a time.

import { api } from "../api.js";
import { h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { table } from "./blocks.js";
import { button } from "./buttons.js";
import { linkNotice } from "./states.js";

const PAGE = 50;

/** They are read from the start each time, so a deleted item is never needed to say where a page begins. */
async function firstPages(path, pages, signal) {
  const items = [];
  while (true) {
    const query = new URLSearchParams({ limit: PAGE, ...(items.length && { after: items.at(-1).id }) });
    const { data, has_more: hasMore } = await api(`${path}?${query}`, { signal });
    items.push(...data);
    if (!hasMore || items.length >= pages * PAGE) return [items, hasMore];
  }
}

/**
 * Gives the list's elements, and the function that refreshes it. `columns` has, for each heading, the function
 * that makes an item's cell. An admin's items have owners, which follow the first column.
 */
export async function listing(path, label, columns, nothing, signal) {
  const [element, [trouble, onLink]] = [h(".card.listing"), linkNotice()];
  let [pages, asked] = [1, 0];

  function showMore() {
    pages += 1;
    return refresh();
  }

  const draw = redrawer(element, (items, hasMore) => {
    if (!items.length) return nothing;
    const shown = Object.entries(columns);
    if (items.some((item) => item.owner_name))
      shown.splice(1, 0, ["Owner", (item) => item.owner_name ?? "No key"]);
    const headings = shown.map(([heading]) => heading || h("span.unseen", "Actions"));
    const rows = items.map((item) => shown.map(([, cell]) => cell(item)));
    return [table(label, headings, rows), hasMore && h("div", button("Show more", showMore))];
  });
  async function refresh() {
    const turn = ++asked;
    const [items, hasMore] = await firstPages(path, pages, signal);
    if (turn !== asked) return;
    const ages = items.map((item) => format.ago(item.created_at)); // so that it is redrawn as they change
    draw(items, hasMore, ages);
  }
  await refresh();
  every(3, signal, refresh, onLink);
  return [[trouble, element], refresh];
}
