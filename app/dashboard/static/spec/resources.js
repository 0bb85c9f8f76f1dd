// What a form's controls choose from: the caller's uploads with their columns, and the completed projects.

import { api, datasetPath, projectPath, upload } from "../api.js";

/** `uploaded`, `preview` and `project` answer at once, with { found }, { error }, or {} until `onChange`. */
export class Resources {
  #answers = new Map();
  #signal;
  onChange = () => {};
  sending = 0;

  static async load(signal) {
    const paths = ["datasets?limit=100", "projects?status=completed&limit=50"];
    const [uploads, completed] = await Promise.all(paths.map((path) => api(path, { signal })));
    return new Resources(uploads.data, completed.data, signal);
  }

  constructor(uploads, completed, signal) {
    this.uploads = uploads;
    this.adapters = completed.filter((project) => project.method !== "full");
    this.#signal = signal;
    for (const found of uploads) this.#answers.set(datasetPath(found.id), { found });
    for (const found of completed) this.#answers.set(projectPath(found.id), { found });
  }

  #ask(path) {
    if (!this.#answers.has(path)) {
      this.#answers.set(path, {});
      const settle = (answer) => {
        this.#answers.set(path, answer);
        if (!this.#signal.aborted) this.onChange();
      };
      api(path, { signal: this.#signal }).then(
        (found) => settle({ found }),
        (error) => settle({ error }),
      );
    }
    return this.#answers.get(path);
  }

  uploaded(id) {
    return this.#ask(datasetPath(id));
  }

  project(id) {
    return this.#ask(projectPath(id));
  }

  preview({ id, header = true, encoding }) {
    if (!this.uploaded(id).found) return this.uploaded(id);
    return this.#ask(
      `${datasetPath(id)}/preview?${new URLSearchParams({ header, ...(encoding && { encoding }) })}`,
    );
  }

  /** Forgets the requests that failed, so that they are made again. */
  retry() {
    for (const [path, { error }] of this.#answers) if (error) this.#answers.delete(path);
    this.onChange();
  }

  /** Whether a spec names an upload or a project that has turned out to be deleted. */
  lacksSomeOf(spec) {
    const text = JSON.stringify(spec);
    const isNamed = (path) => text.includes(JSON.stringify(decodeURIComponent(path.split("/").at(-1))));
    return [...this.#answers].some(([path, { error }]) => error?.status === 404 && isNamed(path));
  }

  async upload(file, onProgress, signal) {
    this.sending += 1;
    this.onChange();
    try {
      const found = await upload(file, onProgress, AbortSignal.any([this.#signal, signal]));
      this.uploads.unshift(found);
      this.#answers.set(datasetPath(found.id), { found });
      return found;
    } finally {
      this.sending -= 1;
      setTimeout(() => this.#signal.aborted || this.onChange()); // by then, the caller has set the new id
    }
  }
}
