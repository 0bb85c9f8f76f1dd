// The spec that is being written. It holds only what was chosen, never the defaults.

const SOURCES = ["dataset_id", "dataset_path", "dataset_name", "datasets"];

export class Draft {
  #watchers = [];

  constructor(spec) {
    this.spec = spec;
  }

  /** A dot reaches into a group. */
  get(name) {
    return name.split(".").reduce((found, part) => found?.[part], this.spec);
  }

  /** `undefined` restores the default. A new source of data replaces the old. */
  set(name, value) {
    const [top, inner] = name.split(".");
    if (inner) {
      const members = Object.entries({ ...this.spec[top], [inner]: value }).filter(
        ([, each]) => each !== undefined,
      );
      value = members.length ? Object.fromEntries(members) : undefined;
    }
    const replaced = SOURCES.includes(top) && value !== undefined ? SOURCES : [];
    const entries = Object.entries({ ...this.spec, [top]: value });
    this.spec = Object.fromEntries(
      entries.filter(([key, each]) => each !== undefined && (key === top || !replaced.includes(key))),
    );
    for (const watcher of this.#watchers) watcher();
  }

  /** It is called now, and after each change. */
  watch(watcher) {
    this.#watchers.push(watcher);
    watcher();
  }

  get source() {
    return SOURCES.find((name) => name in this.spec);
  }

  /** What is still to be chosen, if anything is. */
  get lack() {
    if (this.source) return this.spec.base_model ? null : "Pick a model";
    return this.spec.base_model ? "Add a file" : "Add a file and pick a model";
  }
}
