// What a file can teach. A further goal is one entry in GOALS.
//
//   title, about   what its button says
//   takes          whether a file's preview could serve it
//   suggests       whether the preview says that it is what the file is for. The first such goal is chosen.
//   isIn           whether a spec alone shows that it has this goal. The first such goal is taken.
//   columns        the settings that name its columns, each with its label
//   start          the settings that choosing it gives, for a preview
//   fields         further settings to show with its columns, and `usual` those for the Settings card
//   evaluation     the kind of evaluation that its test file gets
//   models         its list in models.js

const TRY_PROMPTS = { sample_prompts: "Prompts to try before and after" };
const OTHER_SHAPES = ["preference", "text", "tokens", "segments", "words", "sentence_pair"];

const namesOf = (preview, ...contents) =>
  contents
    .flatMap((content) => preview.columns.filter((each) => each.content === content))
    .map(({ name }) => name);

/** The file's columns with sentences, in their order, and then its others. */
const likelyTexts = (preview) => namesOf(preview, "text", "labels", "lists", "numbers");

const isTable = (preview, columns) => !preview.images && preview.columns.length >= columns;
const hasAnswers = ({ shape }) => Boolean(shape) && !OTHER_SHAPES.includes(shape);

/** Gives the parts the likeliest columns, in order. A part that the service finds by itself keeps its column. */
function guessed(preview, ...parts) {
  const known = parts.map((part) => preview.parts[part]);
  const free = likelyTexts(preview).filter((name) => !known.includes(name));
  const columns = Object.fromEntries(parts.map((part, at) => [part, known[at] ?? free.shift()]));
  return preview.columns.length ? { columns } : {};
}

function classifier(preview) {
  const column =
    preview.label_column ?? [...namesOf(preview, "labels", "numbers"), preview.columns.at(-1)?.name][0];
  const isNumbers = column !== preview.label_column && namesOf(preview, "numbers").includes(column);
  const text = [preview.parts.text, preview.parts.prompt, ...likelyTexts(preview)].find(
    (name) => name !== undefined && name !== column,
  );
  // A conversation or a pair of sentences is read whole, as the service finds it.
  const isWhole = preview.parts.messages || preview.parts.text_pair;
  return {
    heads: [{ name: "label", kind: isNumbers ? "regression" : "classification", column }],
    columns: isWhole || text === undefined ? undefined : { text },
    next_token_weight: 0,
  };
}

export const GOALS = {
  answer: {
    title: "Answer like this",
    about: "Reply to a prompt as your examples do.",
    takes: (preview) => hasAnswers(preview) || isTable(preview, 2),
    suggests: (preview) => hasAnswers(preview) && preview.parts.completion !== preview.label_column,
    isIn: ({ columns = {} }) => columns.completion ?? columns.messages,
    columns: { "columns.prompt": "Prompt", "columns.completion": "Answer" },
    start: (preview) => (hasAnswers(preview) ? {} : guessed(preview, "prompt", "completion")),
    usual: TRY_PROMPTS,
    evaluation: "exact_match",
    models: "chat",
  },
  classify: {
    title: "Classify",
    about: "Give each text a label or a score.",
    takes: (preview) => isTable(preview, 2),
    suggests: (preview) => preview.label_column !== null && preview.shape !== "preference",
    isIn: ({ heads }) => heads,
    columns: { "columns.text": "Text", "heads.0.column": "Label" },
    start: classifier,
    fields: { "heads.0.kind": "Kind of label" },
    evaluation: "classification",
    models: "encoder",
  },
  prefer: {
    title: "Prefer",
    about: "Favour the better of two answers.",
    takes: (preview) => preview.shape === "preference" || isTable(preview, 3),
    suggests: ({ shape }) => shape === "preference",
    isIn: ({ columns }) => columns?.rejected,
    columns: {
      "columns.prompt": "Prompt",
      "columns.chosen": "Better answer",
      "columns.rejected": "Worse answer",
    },
    start: (preview) =>
      preview.shape === "preference" ? {} : guessed(preview, "prompt", "chosen", "rejected"),
    usual: TRY_PROMPTS,
    models: "chat",
  },
  continue: {
    title: "Continue text",
    about: "Write on in the style of your text.",
    takes: (preview) =>
      isTable(preview, 1) && (namesOf(preview, "text", "labels").length > 0 || !hasAnswers(preview)),
    suggests: ({ shape }) => ["text", "tokens", "segments"].includes(shape),
    isIn: ({ columns, heads }) => columns?.text && !heads,
    columns: { "columns.text": "Text" },
    start: (preview) => (GOALS.continue.suggests(preview) ? {} : guessed(preview, "text")),
    usual: TRY_PROMPTS,
    evaluation: "perplexity",
    models: "base",
  },
  draw: {
    title: "Draw",
    about: "Make pictures of your subject or in your style.",
    takes: ({ images }) => images !== null,
    suggests: ({ images }) => images !== null,
    isIn: (spec) => spec.instance_prompt ?? spec.trigger_word,
    columns: {},
    start: () => ({}),
    fields: {
      instance_prompt: "What the pictures show",
      trigger_word: "Trigger word",
      class_prompt: "What the class pictures show",
      class_dataset_id: "Class pictures",
    },
    usual: { sample_prompts: "Prompts to draw" },
    models: "images",
  },
};
