// A `columns.prompt` that is a row's picture and then a fixed instruction, as in "{scan}What is the total?".

export const promptWith = (images, text) => (text ? `{${images}}${text.replace(/[{}]/g, "$&$&")}` : images);

/** The instruction, which may be empty, or null if the prompt is of another kind. */
export function instructionIn({ images, prompt } = {}) {
  if (images == null || prompt == null) return null;
  const text = `${prompt}`.slice(`{${images}}`.length).replace(/([{}])\1/g, "$1");
  return promptWith(images, text) === prompt ? text : null;
}
