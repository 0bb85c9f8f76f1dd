// The end of a project's log. It follows new lines, unless the reader has scrolled up.

import { artifactPath, download } from "../../api.js";
import { fill, h, redrawer } from "../../dom.js";
import * as format from "../../format.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { empty } from "../../parts/states.js";
import { ENDED } from "../../parts/status.js";

// A line from version 0.1 has no offset from UTC.
const LINE = /^(\d{4}-\d\d-\d\d) ([\d:]{8})[.,]\d+([+-]\d\d:\d\d)? ([A-Z]+) (.*)$/s;
const clock = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

function line(text) {
  const [, day, written, offset, level, message] = LINE.exec(text) ?? [];
  const time = offset && new Date(`${day}T${written}${offset}`);
  const stamp =
    time > 0
      ? h("time", { title: format.moment(time), datetime: time.toISOString() }, clock.format(time))
      : h("time", { title: day }, written);
  return h("div", { "data-level": level }, level ? [stamp, " ", message] : text || " ");
}

function zoneOf(lines) {
  const own = `Times are in your time zone, ${clock.resolvedOptions().timeZone}.`;
  const [known, unknown] = ["time[datetime]", "time:not([datetime])"].map((each) =>
    lines.querySelector(each),
  );
  if (!unknown) return known ? own : "";
  return known
    ? `${own} Those that an older worker wrote are on its own clock.`
    : "Times are on the clock of an older worker, which did not record its time zone.";
}

export function log(run) {
  const lines = h(".log", { role: "log", tabindex: 0, "aria-label": "Log", "aria-live": "off" });
  const [none, about] = [h("div"), h("p.muted")];
  const drawNone = redrawer(none, (ended) =>
    ended
      ? empty("file", "There is no log", "The project ended before a worker had begun to train it.")
      : empty("file", "Nothing is logged yet", "Lines appear here once a worker has taken the project."),
  );
  const save = button("Download", () => download(artifactPath(run.id, "train.log")), {
    icon: "download",
    small: true,
  });
  let [shown, following, top] = ["", true, 0];
  const toEnd = () => following && (lines.scrollTop = lines.scrollHeight);
  lines.onscroll = () => {
    const atEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 40;
    following = atEnd || (following && lines.scrollTop >= top);
    top = lines.scrollTop;
  };
  new ResizeObserver(toEnd).observe(lines);

  run.watch(["log"], () => {
    const { text } = run.log;
    if (!text.startsWith(shown)) fill(lines, (shown = ""));
    for (const added of text.slice(shown.length).split("\n").slice(0, -1)) lines.append(line(added));
    shown = text;
    const cut = run.log.cut ? "These are the last lines, and the download has them all. " : "";
    about.textContent = cut + zoneOf(lines);
    [lines.hidden, save.hidden, none.hidden, about.hidden] = [
      !text,
      !text,
      Boolean(text),
      !about.textContent,
    ];
    toEnd();
  });
  run.watch(["project"], () => drawNone(ENDED.includes(run.project.status)));
  return card("Log", save, about, lines, none);
}
