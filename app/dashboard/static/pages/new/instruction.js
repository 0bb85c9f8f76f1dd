// The prompt of a table that has pictures and no questions: the picture, and then words that the user types.

import { h } from "../../dom.js";
import { instructionIn, promptWith } from "../../parts/instruction.js";
import { field } from "../../spec/fields.js";
import { pictureColumn } from "./goals.js";

const imagesOf = (draft) => draft.get("columns.images") ?? (draft.preview && pictureColumn(draft.preview));
const instructionOf = (draft) => instructionIn(draft.spec.columns);

/** By a column's setting, the `get` and `set` that keep the prompt and the pictures' column in step. */
export const pictureAccessors = (draft) => ({
  "columns.images": {
    set(images) {
      const text = instructionOf(draft);
      const prompt = text !== null && { "columns.prompt": images && promptWith(images, text) };
      draft.update({ "columns.images": images, ...prompt });
    },
  },
  "columns.prompt": {
    get: () => draft.get(instructionOf(draft) === null ? "columns.prompt" : "columns.images"),
    set(prompt) {
      // The column stands for its pictures only if `columns.images` names it.
      const images = imagesOf(draft);
      const isNamed = prompt === images || `${prompt}`.includes(`{${images}}`);
      draft.update({ "columns.prompt": prompt, ...(isNamed && { "columns.images": images }) });
    },
  },
});

const INSTRUCTION = {
  name: "instruction",
  kinds: [{ type: "string", maxLength: Infinity }],
  description: "What is asked about every picture, such as: What is the total?",
};

export function instructionField(draft) {
  const accessors = {
    get: () => instructionOf(draft) || undefined,
    set: (text) => draft.set("columns.prompt", promptWith(imagesOf(draft), text)),
  };
  const hint = "To ask the same about every picture, choose the pictures' column as the prompt.";
  return draft.section(
    () => [instructionOf(draft) !== null, imagesOf(draft) !== undefined],
    (isAsked, hasColumn) =>
      isAsked
        ? field(INSTRUCTION, draft, { label: "Instruction", ...accessors })
        : hasColumn && h("p.hint", hint),
  );
}
