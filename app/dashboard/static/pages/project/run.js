// All that is known of one project, kept up to date for the panels that show it.

import { api, artifactPath, projectPath } from "../../api.js";
import { every, follow } from "../../live.js";
import { ENDED, isUnderWay } from "../../parts/status.js";

const DOCUMENTS = {
  report: "report.json",
  plan: "plan.json",
  data: "data_report.json",
  pictures: "samples/index.json",
  adapter: "adapter/loraworks.json",
  model: "model/loraworks.json",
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
  #versions = {};
  #following = null; // what stops the stream, while one is open
  #streamed = {}; // its latest progress, which may be ahead of any answer
  #stale = true;
  #refreshed = Promise.resolve();

  constructor(project, signal, onLink) {
    Object.assign(this, { project, id: project.id, signal, onLink });
    this.#follow();
    this.refresh();
    // An ended project is asked for too. It may be edited, started again or deleted, or its key revoked.
    every(
      3,
      signal,
      () => this.refresh(),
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
    await api(projectPath(this.id, action), { method: "POST" });
    await this.refresh();
  }

  /** Queues a follow-up job. `route` is such as "merges". */
  async startJob(route, body = {}) {
    await api(projectPath(this.id, route), { body });
    await this.refresh();
  }

  async #follow() {
    this.#following?.abort();
    const mine = (this.#following = new AbortController());
    const handlers = { progress: this.#progress, curves: this.#curves, steps: this.#steps, log: this.#log };
    await follow(
      projectPath(this.id, "events"),
      AbortSignal.any([this.signal, mine.signal]),
      (name, data) => handlers[name]?.call(this, data),
      this.onLink,
    );
    if (this.#following === mine) [this.#following, this.#streamed] = [null, {}];
  }

  #progress(progress) {
    const moved = ["status", "attempt"].some((name) => progress[name] !== this.project[name]);
    Object.assign(this.project, (this.#streamed = progress));
    this.#changed("project");
    if (!moved) return;
    this.#stale = true;
    this.refresh();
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
    // A new stream starts with them thinned.
    if (Object.values(this.series).some(({ steps }) => steps.length > MOST_POINTS)) this.#follow();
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

  #get(path) {
    return api(path, { signal: this.signal });
  }

  async #list(name) {
    return (await this.#get(projectPath(this.id, name))).data;
  }

  async #fetch() {
    const [project, jobs] = await Promise.all([this.#get(projectPath(this.id)), this.#list("jobs")]);
    const [before, statuses] = [this.project, (list) => String(list.map((each) => each.id + each.status))];
    const hasRunAgain =
      !ENDED.includes(project.status) ||
      (before.completed_at && before.completed_at !== project.completed_at);
    this.#stale ||=
      [project, ...jobs].some(isUnderWay) ||
      statuses([project, ...jobs]) !== statuses([before, ...this.jobs]) ||
      project.output_path !== before.output_path;
    this.project = { ...project, ...this.#streamed };
    if (before.output_path && !project.output_path) this.#startOver();
    if (hasRunAgain && !this.#following) this.#follow();
    this.#changed("project");
    if (this.#stale) {
      await this.#fetchFiles();
      this.jobs = jobs; // after the files, so that a job that has completed has its own
      this.#changed("files");
    }
    this.onLink(null);
  }

  /** An edited project has been started from step 0, and nothing of its last run applies. */
  #startOver() {
    [this.documents, this.#versions] = [{}, {}];
    this.#log({ offset: 0, text: "" });
    this.#follow();
  }

  async #fetchFiles() {
    this.#stale = false;
    try {
      const [files, attempts] = await Promise.all([this.#list("artifacts"), this.#list("attempts")]);
      const [documents, versions] = [{ ...this.documents }, {}]; // no panel sees only some of the new ones
      const fetched = Object.entries(DOCUMENTS).map(async ([name, path]) => {
        const file = files.find((each) => each.path === path);
        const version = file && `${this.project.output_path} ${file.size_bytes}`;
        // A new attempt writes these again. Until it has, the last attempt's are shown.
        if (file && version !== this.#versions[name])
          documents[name] = await this.#get(artifactPath(this.id, path));
        versions[name] = version;
      });
      await Promise.all(fetched);
      Object.assign(this, { files, attempts, documents });
      this.#versions = versions;
    } catch (error) {
      this.#stale = true;
      throw error;
    }
  }

  has(path) {
    return Boolean(this.files?.some((file) => file.path === path || file.path.startsWith(`${path}/`)));
  }

  /** The loraworks.json of a completed language model: its heads, its tools and how it reads its inputs. */
  get description() {
    const { report, adapter, model } = this.documents;
    return report && this.project.status === "completed" ? (adapter ?? model) : undefined;
  }

  get ofPictures() {
    return this.documents.data?.kind === "images";
  }
}
