// The first rows of an upload, as a table.

import { h } from "../dom.js";
import * as format from "../format.js";
import { table } from "./blocks.js";

export const columnTitle = (name) => (typeof name === "number" ? `Column ${name}` : name);

/** `preview` is what `/datasets/{id}/preview` returns. Each of `roles` is a column and what it is used as. */
export function previewTable({ columns, rows, images, has_more: hasMore, picture_column: pictures }, roles = []) {
  const headings = columns.map(({ name }) => [
    h("span.clipped", columnTitle(name)),
    roles.filter(([column]) => column === name).map(([, role]) => h("span.tag.info", role)),
  ]);
  const cells = rows.map((row) => row.map((cell) => h(".cell", { title: cell }, cell)));
  const shown = table("First rows", headings, cells);
  const count = format.counted(rows.length, "row");
  const caption = images ? format.counted(images, "picture") : hasMore ? `The first ${count}` : count;
  const where = !images && pictures !== null && `, with pictures in “${columnTitle(pictures)}”`;
  return h("figure.preview", h("figcaption", caption, where), shown);
}
