// The models to suggest for each kind of goal, the smallest first.
//
// `gib` is the device memory that a LoRA on short examples needs, with room to spare. One with `gpu` is too
// slow on a CPU to suggest there. `pixels` is the `max_image_pixels` that goes with it.

const MODELS = {
  chat: [
    { id: "HuggingFaceTB/SmolLM2-135M-Instruct", gib: 2, about: "Tiny. Trains in minutes on a CPU." },
    { id: "HuggingFaceTB/SmolLM2-360M-Instruct", gib: 4, about: "Small. Better answers, and slower." },
    { id: "Qwen/Qwen2.5-1.5B-Instruct", gib: 7, gpu: true, about: "Capable, and quick on a GPU." },
    { id: "Qwen/Qwen2.5-7B-Instruct", gib: 20, gpu: true, about: "The strongest of these." },
  ],
  vision: [
    { id: "HuggingFaceTB/SmolVLM-256M-Instruct", gib: 4, pixels: 512 ** 2, about: "Tiny. Trains on a CPU." },
    { id: "Qwen/Qwen3-VL-2B-Instruct", gib: 10, gpu: true, pixels: 1024 ** 2, about: "Quick on a GPU." },
    { id: "Qwen/Qwen3-VL-4B-Instruct", gib: 15, gpu: true, pixels: 1024 ** 2, about: "Larger, and slower." },
    { id: "google/gemma-3-4b-it", gib: 15, gpu: true, about: "Gated. Sees 896 × 896 pixels." },
    { id: "Qwen/Qwen3-VL-8B-Instruct", gib: 26, gpu: true, pixels: 1024 ** 2, about: "For a large GPU." },
    { id: "google/gemma-3-12b-it", gib: 36, gpu: true, about: "Gated. The largest of these." },
  ],
  base: [
    { id: "HuggingFaceTB/SmolLM2-135M", gib: 2, about: "Tiny. Trains in minutes on a CPU." },
    { id: "HuggingFaceTB/SmolLM2-360M", gib: 4, about: "Small. Better text, and slower." },
    { id: "Qwen/Qwen2.5-1.5B", gib: 7, gpu: true, about: "Capable, and quick on a GPU." },
    { id: "Qwen/Qwen2.5-7B", gib: 20, gpu: true, about: "The strongest of these." },
  ],
  encoder: [
    { id: "sentence-transformers/all-MiniLM-L6-v2", gib: 1, about: "English. Trains in minutes on a CPU." },
    { id: "sentence-transformers/all-mpnet-base-v2", gib: 3, about: "English. Larger, and slower." },
    { id: "FacebookAI/xlm-roberta-base", gib: 4, about: "For about 100 languages." },
  ],
  images: [
    { id: "stable-diffusion-v1", gib: 7, about: "512 pixels. Takes hours on a CPU." },
    { id: "stable-diffusion-xl", gib: 11, gpu: true, about: "1,024 pixels, with finer detail." },
  ],
};

const fits = ({ gib, gpu }, { kind, memory_bytes: bytes }) =>
  bytes >= gib * 2 ** 30 && !(gpu && kind === "cpu");

/** The list's models that one of the devices can train. While no device is known, that is all of them. */
export const modelsFor = (list, devices) =>
  MODELS[list].filter((model) => !devices.length || devices.some((device) => fits(model, device)));

/** The larger models of a student's family, which share its vocabulary. */
export function teachersFor(student, goal, devices) {
  const family = (id) => id.split("-")[0];
  const fitting = modelsFor(goal.models, devices);
  const at = fitting.findIndex(({ id }) => id === student);
  return at < 0 ? [] : fitting.slice(at + 1).filter(({ id }) => family(id) === family(student));
}

export const isSuggested = (id) =>
  Object.values(MODELS).some((list) => list.some((model) => model.id === id));

export const isOfOtherList = (id, list) => isSuggested(id) && !MODELS[list].some((model) => model.id === id);

/** The changes that choose a base model, or none. It brings its picture size, unless the user has set one. */
export function withModel(spec, id) {
  const pixels = (model) => MODELS.vision.find((each) => each.id === model)?.pixels;
  const isOwn = ![undefined, pixels(spec.base_model)].includes(spec.max_image_pixels);
  return { base_model: id, ...(!isOwn && { max_image_pixels: pixels(id) }) };
}
