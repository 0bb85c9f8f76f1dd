// Numbers, sizes and times, as people read them. What is not known is a dash.

export const NONE = "–";

const known = (format) => (value) => (value == null ? NONE : format(value));

// Making a formatter takes far longer than using one.
const [whole, compact, precise] = [
  { maximumFractionDigits: 0 },
  { notation: "compact", maximumSignificantDigits: 3 },
  { maximumSignificantDigits: 4 },
].map((options) => new Intl.NumberFormat("en", options).format);

export const count = known(whole);

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const short = known(compact);

export const number = known((value) => {
  const size = Math.abs(value);
  if (size && (size < 0.001 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return size < 1e4 ? precise(value) : whole(value);
});

export const loss = known((value) =>
  value >= 0.001 && value < 100 ? value.toFixed(value < 0.01 ? 4 : 3) : number(value),
);

export const percent = known((share) => `${Number((100 * share).toPrecision(share < 0.1 ? 2 : 3))}%`);

export const bytes = known((value) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const scaled = value / 1024 ** power;
  return `${scaled < 100 ? Number(scaled.toPrecision(3)) : count(scaled)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((value) => {
  const seconds = Math.max(1, Math.round(value));
  const units = [
    [86_400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const first = units.findIndex(([size]) => seconds >= size);
  const [[size, unit], [lesser, lesserUnit] = []] = units.slice(first);
  const rest = lesser && Math.floor((seconds % size) / lesser);
  return `${Math.floor(seconds / size)} ${unit}${rest ? ` ${rest} ${lesserUnit}` : ""}`;
});

export const secondsBetween = (start, end) =>
  start && ((end ? new Date(end) : new Date()) - new Date(start)) / 1000;

export const moment = known((time) =>
  new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" }),
);

export const ago = known((time) => {
  const seconds = secondsBetween(time);
  if (seconds > 7 * 86_400) return new Date(time).toLocaleDateString("en", { dateStyle: "medium" });
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ", 2).join(" ")} ago`;
});

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1).replaceAll("_", " ");

export const shortened = (text, most) =>
  text.length > most ? `${text.slice(0, most).toWellFormed().trimEnd()}…` : text;

/** A setting's value, as it would be typed. */
export const setting = known((value) => (typeof value === "string" ? value : JSON.stringify(value)));

/** A folder goes by its own name, and a hub id stays whole. */
export const modelName = (model) =>
  model.split("/").length > 2 ? model.split("/").findLast(Boolean) : model;

export const projectName = (project) => project.name ?? `Untitled ${project.id.slice(5, 11)}`;

export const sweepName = (sweep) => sweep.name ?? `Sweep of ${modelName(sweep.base_model)}`;
