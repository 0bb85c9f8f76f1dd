// The spec that is being written. It holds only what was chosen, never the defaults.

import { fill, h } from "../../dom.js";

const SOURCES = ["dataset_id", "dataset_path", "dataset_name", "datasets"];
// Ways to say one thing. Choosing one clears the others, which would overrule it or be refused with it.
const ALTERNATIVES = [
  SOURCES,
  ["eval_dataset_id", "eval_dataset_path", "eval_fraction"],
  ["class_dataset_id", "class_dataset_path", "num_class_images"],
  ["initial_project", "initial_adapter"],
  ["num_epochs", "max_steps"],
];

const asJson = (value) => (value === undefined ? value : JSON.parse(JSON.stringify(value)));

/** A copy of `whole` with a value at a path. A group or a list that is left empty becomes `undefined`. */
function withValue(whole, [step, ...rest], value) {
  if (step === undefined) return value;
  const entries = Object.entries({ ...whole, [step]: withValue(whole?.[step], rest, value) });
  const kept = entries.filter(([, each]) => each !== undefined);
  if (!kept.length) return undefined;
  return /^\d+$/.test(step) ? kept.map(([, each]) => each) : Object.fromEntries(kept);
}

export class Draft {
  #watchers = new Set();
  #isHeld = false;
  #isStale = false;
  #isNotifying = false;

  /**
   * `view` has what the form knows besides the spec: the `goal`, the `file` that it was set for, `header`, and in
   * `own` the values of a page's own steps.
   */
  constructor(spec, view, resources, signal) {
    Object.assign(this, { spec, view, resources });
    resources.onChange = () => this.changed();
    // Pressing a button ends the typing in a field. If the page moved then, the release would miss the button,
    // so the watchers wait for the click. A select keeps the release to itself, and has no need of it.
    const options = { capture: true, signal };
    const release = () => {
      this.#isHeld = false;
      if (this.#isStale) this.changed();
    };
    addEventListener("mousedown", ({ target }) => (this.#isHeld = !target.closest("select")), options);
    addEventListener("mouseup", () => setTimeout(release), options);
    for (const type of ["click", "contextmenu", "dragend", "keydown"])
      addEventListener(type, release, options);
  }

  /** A dot reaches into a group or a list. */
  get(name) {
    return name.split(".").reduce((found, part) => found?.[part], this.spec);
  }

  /** `undefined` restores the default. */
  set(name, value) {
    this.update({ [name]: value });
  }

  /** Sets several settings, and parts of the view, as one change. */
  update(changes, view = {}) {
    for (const [name, value] of Object.entries(changes)) {
      const rivals = value === undefined ? [] : (ALTERNATIVES.find((names) => names.includes(name)) ?? []);
      const spec = Object.entries(this.spec).filter(([key]) => key === name || !rivals.includes(key));
      this.spec = withValue(Object.fromEntries(spec), name.split("."), asJson(value)) ?? {};
    }
    Object.assign(this.view, view);
    this.changed();
  }

  /** Calls the watchers. If one of them changes the draft, they are all called again afterwards. */
  changed() {
    this.#isStale = true;
    if (this.#isHeld || this.#isNotifying) return;
    this.#isNotifying = true;
    try {
      while (this.#isStale) {
        this.#isStale = false;
        for (const watcher of this.#watchers) watcher();
      }
    } finally {
      this.#isNotifying = false;
    }
  }

  /** It is called now, and after each change. */
  watch(watcher) {
    this.#watchers.add(watcher);
    watcher();
  }

  /** An element that `render` fills anew whenever the values of `subject()` change. Its old watchers then end. */
  section(subject, render) {
    const element = h(".slot");
    let [drawn, own] = [null, []];
    this.watch(() => {
      const values = subject();
      if (drawn === (drawn = JSON.stringify(values))) return;
      for (const watcher of own) this.#watchers.delete(watcher);
      const others = this.#watchers.size;
      fill(element, render(...values));
      own = [...this.#watchers].slice(others);
    });
    return element;
  }

  get source() {
    return SOURCES.find((name) => name in this.spec);
  }

  /** The upload whose columns are chosen from, and how to read it. In a mix, it is the first. */
  get file() {
    const id = this.spec.dataset_id ?? this.spec.datasets?.[0]?.id;
    return id && { id, header: this.view.header, encoding: this.spec.encoding };
  }

  /** The start of that upload, once it is known. */
  get preview() {
    return this.file && this.resources.preview(this.file).found;
  }

  get isReading() {
    const { found, error } = this.file ? this.resources.preview(this.file) : { found: true };
    return !found && !error;
  }

  /** What is still to be done before the spec can be sent, if anything is. */
  get lack() {
    if (this.resources.lacksSomeOf(this.spec)) return "Replace what has been deleted";
    if (this.resources.sending) return "Wait for the upload";
    if (this.isReading) return "Wait for the file to be read";
    if (this.source) return this.spec.base_model ? null : "Pick a model";
    return this.spec.base_model ? "Add a file" : "Add a file and pick a model";
  }
}
