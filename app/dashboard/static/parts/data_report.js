// A data report, of text or of pictures.

import { h } from "../dom.js";
import * as format from "../format.js";
import { facts, figures, table } from "./blocks.js";
import { notice } from "./states.js";

const LISTED_PICTURES = 100;
const LISTED_CLASSES = 200;

const heldOut = (count) => (count ? `${format.count(count)} more held out` : "none held out");

export function dataReportView(report) {
  const skipped = report.datasets.flatMap((dataset) => dataset.invalid.map((fault) => `Skipped ${fault}`));
  const notes = [...report.notes, ...skipped].map((note) => notice("warn", note));
  const [totals, ...rest] = report.kind === "images" ? pictures(report) : text(report);
  return h(".stack", totals, notes, report.datasets.map(source), rest);
}

function source({ name, rows, kept, dropped, shapes, role }) {
  const lost = Object.entries(dropped).map(
    ([reason, count]) => `, ${format.count(count)} dropped (${reason})`,
  );
  return facts({
    File: [name, role && role !== "train" && ` (${role.replace("_", " ")})`],
    "Read as": shapes && Object.keys(shapes).join("; "),
    [shapes ? "Rows" : "Pictures"]: `${format.count(rows)} read, ${format.count(kept)} kept${lost.join("")}`,
  });
}

/** For each head that has classes, their counts in each dataset. A head of numbers counts only their width. */
function classesOf({ datasets }) {
  const heads = new Set(datasets.flatMap(({ labels = {} }) => Object.keys(labels)));
  return [...heads]
    .map((head) => {
      const counts = datasets.map(({ labels }) => new Map(Object.entries(labels?.[head] ?? {})));
      const names = [...new Set(counts.flatMap((each) => [...each.keys()]))];
      const rows = names.map((name) => [name, ...counts.map((each) => each.get(name) ?? 0)]);
      return { head, rows: rows.sort((one, other) => other[1] - one[1]) };
    })
    .filter(({ rows }) => rows.length > 1);
}

function classTable({ head, rows }, datasets) {
  const [title, most] = [`Classes of ${head}`, rows[0][1]];
  const cells = rows
    .slice(0, LISTED_CLASSES)
    .map(([name, ...counts]) => [
      name,
      h("i.bar", { style: { width: `${(100 * counts[0]) / most}%` } }),
      ...counts.map(format.count),
    ]);
  const shown = table(
    title,
    ["Class", h("span.unseen", "Share"), ...datasets.map(({ name }) => name)],
    cells,
  );
  shown.tabIndex = 0; // so that it can be scrolled with the keyboard
  const about =
    rows.length > cells.length
      ? `The ${cells.length} largest of ${format.count(rows.length)}`
      : "The largest first";
  return [h(".row.apart", h("h3", title), h("span.muted", about)), h(".classes", shown)];
}

/** Prompts for a grader have neither tokens nor labels to learn. */
const isOfPrompts = ({ trained_tokens: trained, datasets }) =>
  !trained && !datasets.some(({ labels }) => labels);

/** What is learnt: thumbs, tokens, or else the heads' classes or numbers. */
function learnt(report, classes) {
  const { trained_tokens: trained, total_tokens: total, datasets } = report;
  const thumbs = (label) => datasets.reduce((sum, { feedback }) => sum + (feedback?.[label] ?? 0), 0);
  if (thumbs("false") && !thumbs("other"))
    return ["Good answers", format.count(thumbs("true")), `and ${format.count(thumbs("false"))} bad`];
  if (isOfPrompts(report)) return ["Prompt tokens", format.short(total), "the model writes the answers"];
  if (trained)
    return [
      "Trained tokens",
      format.short(trained),
      `${format.percent(trained / total)} of ${format.short(total)}`,
    ];
  if (classes.length) {
    const [{ rows }] = classes;
    return ["Classes", format.count(rows.length), `smallest: ${format.count(rows.at(-1)[1])}`];
  }
  const counts = Object.values(datasets[0].labels ?? {}).flatMap(Object.values);
  return ["Labelled", format.count(Math.max(0, ...counts)), "rows with a value"];
}

function text(report) {
  const [{ lengths }, classes] = [report, classesOf(report)];
  const bars = lengths.histogram.map((bar) => [`${bar.from} to ${bar.to} tokens`, bar.count]);
  const ends = [lengths.min, lengths.max].map((length) => format.counted(length, "token"));
  return [
    figures([
      ["Examples", format.count(report.train_sequences), heldOut(report.held_out_sequences)],
      learnt(report, classes),
      ["Cut short", format.count(report.truncated), `at ${format.count(report.max_seq_length)} tokens`],
      ["Duplicates", format.count(report.duplicates), "repeated rows"],
    ]),
    report.pictures && pictureTotals(report),
    classes.map((each) => classTable(each, report.datasets)),
    h(
      ".row.apart",
      h("h3", "What the model sees"),
      !isOfPrompts(report) &&
        h(
          "span.muted",
          h("mark", "Highlighted"),
          report.trained_tokens ? " tokens are trained" : " labels are learnt",
        ),
    ),
    report.samples.map(sample),
    h(".row.apart", h("h3", "Lengths"), h("span.muted", `The median is ${format.count(lengths.median)}`)),
    h(
      "div",
      histogram(bars),
      h(
        ".row.apart.muted",
        ends.map((end) => h("small", end)),
      ),
    ),
  ];
}

function pictureTotals({ pictures: totals, train_sequences: examples }) {
  return figures([
    ["Pictures", format.count(totals.distinct), "different ones"],
    ["With pictures", format.count(totals.sequences), `of ${format.counted(examples, "example")}`],
    ["Picture tokens", format.short(totals.tokens), "in an epoch"],
    ["Largest picture", format.count(totals.most_tokens), "tokens"],
  ]);
}

const thumbnail = ({ name, width, height, tokens, thumbnail: src }) =>
  h(
    "li",
    h("img", { src, alt: "" }),
    h("span.clipped", { title: name }, name),
    h("span.muted", `${width} × ${height}, `, h("span.unbroken", format.counted(tokens, "token"))),
  );

function sample({ dataset, row, segments, labels = {}, pictures: shown }) {
  return h(
    "figure.sample",
    h("figcaption", `${dataset}, row ${format.count(row + 1)}`),
    shown && h("ul.thumbnails", { "aria-label": "Pictures" }, shown.map(thumbnail)),
    h(
      "pre",
      segments.map((segment) => (segment.trained ? h("mark", segment.text) : segment.text)),
    ),
    Object.entries(labels).map(([head, label]) => h("pre", `${head}: `, h("mark", label))),
  );
}

function histogram(bars) {
  const tallest = Math.max(...bars.map(([, count]) => count));
  const described = bars.map(([range, count]) => `${range}: ${format.count(count)}`);
  return h(
    ".histogram",
    { role: "img", "aria-label": described.join(". ") },
    bars.map(([, count], at) =>
      h("i", { title: described[at], style: { height: `${(100 * count) / tallest}%` } }),
    ),
  );
}

function pictures(report) {
  const size = (...sides) => h("span.unbroken", sides.join(" × "));
  const rows = report.pictures
    .slice(0, LISTED_PICTURES)
    .map((each) => [
      [each.name.split("/").at(-1), each.held_out && h("p.muted", "held out")],
      each.caption,
      size(each.width, each.height),
      size(...each.bucket),
      format.percent(each.cropped),
    ]);
  const buckets = report.buckets.map(
    ({ width, height, count }) => `${width} × ${height} (${format.count(count)})`,
  );
  const title = `Captions and crops${report.pictures.length > rows.length ? ` of the first ${rows.length}` : ""}`;
  return [
    figures([
      ["Pictures", format.count(report.train_pictures), heldOut(report.held_out_pictures)],
      ["Examples", format.count(report.examples_per_epoch), "in an epoch"],
      ["Resolution", report.resolution, format.counted(buckets.length, "shape")],
      ["Class pictures", format.count(report.class_pictures), "to keep the prior"],
    ]),
    h("h3", "What the model sees"),
    h("img.sheet", { src: report.contact_sheet, alt: "The pictures, as they are cropped" }),
    facts({ Shapes: buckets.join(", ") }),
    h(
      "details",
      h("summary", title),
      table(title, ["Picture", "Caption", "Size", "Trained at", "Cropped"], rows),
    ),
  ];
}
