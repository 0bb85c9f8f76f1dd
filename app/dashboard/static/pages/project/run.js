// All that is known of one project, kept up to date for the panels that show it.

import { api, artifactPath, projectPath } from "../../api.js";
import { every, follow } from "../../live.js";
import { ENDED } from "../../parts/status.js";

const DOCUMENTS = {
  report: "report.json",
  plan: "plan.json",
  data: "data_report.json",
  pictures: "samples/index.json",
};
const MOST_POINTS = 2000;
const MOST_LOG = 500_000;

export class Run {
  series = null;
  log = { text: "", cut: false };
  files = null;
  jobs = [];
  attempts = [];
  documents = {};
  #watchers = { project: [], curves: [], log: [], files: [] };
  #sizes = {};
  #following;
  #stale = true;
  #refreshed = Promise.resolve();

  constructor(project, signal, onLink) {
    Object.assign(this, { project, id: project.id, signal, onLink });
    this.#follow();
    this.refresh();
    const underWay = () =>
      [this.project, ...this.jobs].some(({ status }) => ["queued", "running"].includes(status));
    every(
      3,
      signal,
      async () => (underWay() || this.#stale) && this.refresh(),
      () => {},
    );
  }

  /** `watcher` is called now, and whenever one of those parts changes. */
  watch(parts, watcher) {
    for (const part of parts) this.#watchers[part].push(watcher);
    watcher();
  }

  #changed(part) {
    for (const watcher of this.#watchers[part]) watcher();
  }

  async act(action) {
    const ended = ENDED.includes(this.project.status);
    const project = await api(projectPath(this.id, action), { method: "POST" });
    if (!ended) return; // the stream is open, and may be ahead of this answer
    this.#progress(project);
    this.#follow();
  }

  #follow() {
    this.#following?.abort();
    this.#following = new AbortController();
    const handlers = { progress: this.#progress, curves: this.#curves, steps: this.#steps, log: this.#log };
    const until = AbortSignal.any([this.signal, this.#following.signal]);
    follow(
      projectPath(this.id, "events"),
      until,
      (name, data) => handlers[name]?.call(this, data),
      this.onLink,
    );
  }

  #progress(progress) {
    const moved = ["status", "attempt"].some((name) => progress[name] !== this.project[name]);
    Object.assign(this.project, progress);
    this.#changed("project");
    if (moved) this.refresh();
  }

  #curves({ series }) {
    this.series = series;
    this.#changed("curves");
  }

  #steps(lines) {
    for (const { step, ...line } of lines) {
      for (const [name, value] of Object.entries({
        ...line,
        tokens_per_second: line.tokens / line.seconds,
      })) {
        if (value !== true && !Number.isFinite(value)) continue;
        const series = (this.series[name] ??= { steps: [], values: [], means: [] });
        series.steps.push(step);
        series.values.push(Number(value));
        series.means.push(Number(value));
      }
    }
    this.#changed("curves");
    if (this.series.epoch.steps.length > MOST_POINTS) this.#follow(); // a new stream starts with them thinned
  }

  #log({ offset, continues, text }) {
    const added = continues && offset > 0 && this.log.text.length < MOST_LOG;
    this.log = added ? { ...this.log, text: this.log.text + text } : { text, cut: offset > 0 };
    this.#changed("log");
  }

  /** Fetches what the stream does not carry. One at a time, so that an old answer never follows a new one. */
  refresh() {
    const fail = (error) => this.signal.aborted || this.onLink(error);
    return (this.#refreshed = this.#refreshed.then(() => this.#fetch().catch(fail)));
  }

  async #fetch() {
    this.#stale = true;
    const get = (path) => api(path, { signal: this.signal });
    const lists = ["artifacts", "jobs", "attempts"].map(
      async (name) => (await get(projectPath(this.id, name))).data,
    );
    const [{ started_at, completed_at }, files, jobs, attempts] = await Promise.all([
      get(projectPath(this.id)),
      ...lists,
    ]);
    const fetched = Object.entries(DOCUMENTS).map(async ([name, path]) => {
      const file = files.find((each) => each.path === path);
      // A new attempt writes these again. Until it has, the last attempt's are shown.
      if (file && file.size_bytes !== this.#sizes[name])
        this.documents[name] = await get(artifactPath(this.id, path));
      this.#sizes[name] = file?.size_bytes;
    });
    await Promise.all(fetched);
    Object.assign(this.project, { started_at, completed_at });
    Object.assign(this, { files, jobs, attempts });
    this.#stale = false;
    this.onLink(null);
    this.#changed("files");
  }

  has(path) {
    return Boolean(this.files?.some((file) => file.path === path || file.path.startsWith(`${path}/`)));
  }

  get ofPictures() {
    return this.documents.data?.kind === "images";
  }
}
