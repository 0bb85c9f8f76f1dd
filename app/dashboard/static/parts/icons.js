// Line drawings on a grid of 24.

import { svg } from "../dom.js";

const RING = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";
const PATHS = {
  alert: `${RING}M12 7.5V13M12 16.4v.1`,
  back: "M14.5 6l-6 6 6 6",
  chat: "M4 5h16v11H11l-4.5 4v-4H4z",
  check: "M5 12.5l4.5 4.5L19 7.5",
  chip: "M6 6h12v12H6zM10 10h4v4h-4zM9.5 3v3M14.5 3v3M9.5 18v3M14.5 18v3M3 9.5h3M3 14.5h3M18 9.5h3M18 14.5h3",
  close: "M6.5 6.5l11 11M17.5 6.5l-11 11",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  curve: "M4 4v16h16M8 6c1 7 4 9.5 12 10",
  download: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19z",
  file: "M6 3h8l4.5 4.5V21H6zM13.5 3.5V8H18",
  folder: "M3.5 5.5h6l2 2.5h9v11h-17z",
  info: `${RING}M12 11v5.5M12 7.6v.1`,
  key: "M4 15.5a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0M12 12l8-8M16.5 7.5l3 3",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  next: "M9.5 6l6 6-6 6",
  pause: "M8.5 5.5v13M15.5 5.5v13",
  picture: "M4 5h16v14H4zM4 16l5-5 4 4 2.5-2.5L20 17M15.5 9v.1",
  play: "M7.5 5l11 7-11 7z",
  plus: "M12 5v14M5 12h14",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0M15.5 15.5L20 20",
  sliders: "M4 7h16M4 12h16M4 17h16M9 4.5v5M16 9.5v5M11 14.5v5",
  stop: "M6.5 6.5h11v11h-11z",
  theme: `${RING}M12 3v18M12 8l5-3M12 13l8-5M12 18l8.5-5`,
  trash: "M4.5 7h15M9.5 7V4h5v3M6.5 7l1 13h9l1-13",
  upload: "M12 16V5M7.5 9L12 4.5 16.5 9M5 20h14",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
