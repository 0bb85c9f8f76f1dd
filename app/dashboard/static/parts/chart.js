// A chart of lines over steps, whose values are read with the pointer or the arrow keys.

import { fill, h, svg } from "../dom.js";
import * as format from "../format.js";
import { swatch } from "./blocks.js";
import { logTicks, nearest, smoothed, ticks } from "./scales.js";

const [TOP, RIGHT, BOTTOM] = [10, 14, 24];

/**
 * Gives an element and the function that draws in it. That takes:
 * - lines: each with a label, a color, steps and values; with `means` it is smoothed, and `dots` marks its points
 * - shown: the format of a value; bytes, log, fromZero: the kind of axis; limit: a ceiling to draw
 * - highest: the most that a value can be, above which the axis does not go
 * - inPercent: the steps are percentages of a run
 */
export function chart(label, tall = false) {
  const [picture, cursor, tip] = [
    svg("svg", { "aria-hidden": "true" }),
    svg("g"),
    h(".tip", { role: "status" }),
  ];
  const attributes = { tabindex: 0, role: "group", "aria-label": `${label}. Arrow keys read its values.` };
  const plot = h(tall ? ".plot.tall" : ".plot", attributes, picture, tip);
  const legend = h(".legend");
  let [wanted, size, drawn, at] = [{ lines: [] }, {}, null, null];

  function draw() {
    const { width, height } = size;
    if (!width) return; // it is drawn when it comes into view
    const lines = wanted.lines
      .map((line) => (wanted.log ? positive(line) : line))
      .filter((line) => line.steps?.length);
    drawn = lines.length ? { ...axes(wanted, lines, width, height), lines, width, height } : null;
    const nothing = svg("text.nothing", { x: "50%", y: "50%" }, "No values yet");
    fill(picture, drawn ? [drawn.grid, lines.map((line) => stroke(line, drawn)), cursor] : nothing);
    point(at);
  }

  function point(step) {
    at = drawn && step;
    tip.hidden = at == null;
    if (at == null) return fill(cursor);
    const { x, y, lines, width, height } = drawn;
    const found = lines.map((line) => {
      const index = nearest(line.steps, at);
      return { ...line, step: line.steps[index], value: line.values[index] };
    });
    const best = found.reduce((one, other) =>
      Math.abs(other.step - at) < Math.abs(one.step - at) ? other : one,
    ).step;
    fill(
      cursor,
      svg("line.cursor", { x1: x(best), x2: x(best), y1: TOP, y2: height - BOTTOM }),
      found.map((each) =>
        svg("circle.dot", { cx: x(each.step), cy: y(each.value), r: 4.5, "data-color": each.color }),
      ),
    );
    const rows = found.map((each) => {
      const elsewhere = each.step !== best && h("span.muted", `at ${format.count(each.step)}`);
      return h(
        "div",
        swatch(each.color),
        h("span.clipped", each.label),
        elsewhere,
        h("b", wanted.shown(each.value)),
      );
    });
    fill(tip, h("strong", wanted.inPercent ? `At ${best}%` : `Step ${format.count(best)}`), rows);
    const left = x(best) > width / 2 ? x(best) - tip.offsetWidth - 12 : x(best) + 12;
    tip.style.left = `${Math.max(0, Math.min(left, width - tip.offsetWidth))}px`;
  }

  const onPointer = (event) => point(drawn?.stepAt(event.clientX - plot.getBoundingClientRect().left));
  plot.onpointermove = plot.onpointerdown = onPointer;
  plot.onpointerleave = (event) => event.pointerType === "touch" || point(null);
  plot.onblur = () => point(null);
  plot.onkeydown = (event) => {
    if (!drawn) return;
    const steps = [...new Set(drawn.lines.flatMap((line) => line.steps))].sort((one, other) => one - other);
    const [index, stride] = [at == null ? steps.length : nearest(steps, at), event.shiftKey ? 20 : 1];
    const to = { ArrowLeft: index - stride, ArrowRight: index + stride, Home: 0, End: steps.length }[
      event.key
    ];
    if (to === undefined) return event.key === "Escape" && point(null);
    event.preventDefault();
    point(steps[Math.max(0, Math.min(to, steps.length - 1))]);
  };
  new ResizeObserver(([{ contentRect }]) => {
    size = contentRect;
    draw();
  }).observe(plot);

  return [
    h(".chart", plot, legend),
    (options) => {
      wanted = options;
      const keys = wanted.lines
        .filter((line) => line.steps?.length)
        .map((line) => h("div", swatch(line.color), h("span.clipped", line.label)));
      if (wanted.limit) keys.push(h("div", h("i.swatch.limit"), "Limit"));
      fill(legend, keys.length > 1 && keys);
      draw();
    },
  ];
}

function positive(line) {
  const kept = (list) => list?.filter((_, index) => line.values[index] > 0 && (line.means?.[index] ?? 1) > 0);
  return { ...line, steps: kept(line.steps), values: kept(line.values), means: kept(line.means) };
}

function axes({ shown, log, bytes, limit, highest, fromZero, inPercent }, lines, width, height) {
  const values = lines.flatMap((line) => line.values).concat(limit ?? [], fromZero && !log ? 0 : []);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const unit = bytes ? 1024 ** Math.floor(Math.log2(Math.max(1, high)) / 10) : 1;
  const top = highest >= high ? highest : Infinity;
  const levels = log ? logTicks(low, high, top) : ticks(low, high, height / 62, unit, top);
  const tiny = !log && high < 0.01;
  const labels = levels.map((level) => {
    if (bytes) return shown(level);
    if (tiny && level) return level.toExponential();
    return (log ? level : levels.at(-1)) >= 1e4 ? format.short(level) : format.number(level);
  });
  const left = 12 + 6.6 * Math.max(...labels.map((text) => text.length));

  const last = Math.max(inPercent ? 100 : 1, ...lines.map((line) => line.steps.at(-1)));
  const [across, down, scale] = [width - left - RIGHT, height - TOP - BOTTOM, log ? Math.log : Number];
  const x = (step) => left + (across * step) / last;
  const y = (value) =>
    TOP + (down * (scale(levels.at(-1)) - scale(value))) / (scale(levels.at(-1)) - scale(levels[0]));
  const marks = ticks(0, last, across / 75).filter((step) => step <= last && Number.isInteger(step));
  const rule = (selector, value) =>
    svg(selector, { x1: left, x2: width - RIGHT, y1: y(value), y2: y(value) });
  const grid = [
    levels.map((level, index) => [
      rule("line.rule", level),
      svg("text.level", { x: left - 8, y: y(level) }, labels[index]),
    ]),
    marks.map((step) =>
      svg("text.mark", { x: x(step), y: height - 5 }, inPercent ? `${step}%` : format.short(step)),
    ),
    limit && rule("line.limit", limit),
  ];
  return { x, y, grid, stepAt: (offset) => ((offset - left) * last) / across };
}

function stroke({ label, color, steps, values, means, dots }, { x, y }) {
  const path = (selector, list) =>
    svg(selector, {
      d: `M${list.map((value, at) => `${x(steps[at]).toFixed(1)} ${y(value).toFixed(1)}`).join("L")}`,
    });
  const marked = (dots && steps.length <= 60) || steps.length === 1;
  return svg(
    "g",
    { "data-color": color, "data-line": label },
    means && steps.length >= 12
      ? [path("path.raw", values), path("path.line", smoothed(means))]
      : path("path.line", values),
    marked && values.map((value, at) => svg("circle.dot", { cx: x(steps[at]), cy: y(value), r: 4 })),
  );
}
