// The end of a project's log. It follows new lines, unless the reader has scrolled up.

import { artifactPath, download } from "../../api.js";
import { fill, h } from "../../dom.js";
import { card } from "../../parts/blocks.js";
import { button } from "../../parts/buttons.js";
import { empty } from "../../parts/states.js";

function line(text) {
  const [, day, time, level, message] = /^(\S+) ([\d:]{8}),\d+ ([A-Z]+) (.*)$/s.exec(text) ?? [];
  return h(
    "div",
    { "data-level": level },
    level ? [h("time", { title: day }, time), " ", message] : text || " ",
  );
}

export function log(run) {
  const lines = h(".log", { role: "log", tabindex: 0, "aria-label": "Log", "aria-live": "off" });
  const none = empty(
    "file",
    "Nothing is logged yet",
    "Lines appear here once a worker has taken the project.",
  );
  const cut = h("p.muted", "These are the last lines. The download has them all.");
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
    [lines.hidden, save.hidden, none.hidden, cut.hidden] = [!text, !text, Boolean(text), !run.log.cut];
    toEnd();
  });
  return card("Log", save, cut, lines, none);
}
