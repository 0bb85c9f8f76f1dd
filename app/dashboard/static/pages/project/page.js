// One project. Its stream opens first, so that the service reads a long run while the view is being fetched.

import { api, projectPath } from "../../api.js";
import { linkNotice } from "../../parts/states.js";
import { Run } from "./run.js";

export default async function project({ parts: [id, tab], signal }) {
  const [trouble, onLink] = linkNotice();
  const opened = api(projectPath(id), { signal }).then((found) => new Run(found, signal, onLink));
  const [run, { view }] = await Promise.all([opened, import("./view.js")]);
  return view(run, tab, trouble);
}
