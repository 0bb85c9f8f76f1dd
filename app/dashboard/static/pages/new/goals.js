// What a file can teach. A further goal is one entry in GOALS.
//
//   title, about   what its button says
//   takes          whether a file's preview could serve it
//   suggests       whether the preview says that it is what the file is for. The first such goal is chosen.
//                  A goal without it needs more than the file, so only the user chooses it.
//   isIn           whether a spec alone shows that it has this goal
//   objective      the `objective` that it sets. `objectives` are several to choose from.
//   columns        the settings that name its columns, each with its label
//   start          the settings that choosing it gives, for a preview and the spec so far
//   fields         further settings to show with its columns. `modelFields` and `usual` are for the next cards.
//   evaluation     the kind of evaluation that its test file gets
//   models         its list in models.js. With `canSee`, a file that has pictures gets the vision models.

const TRY_PROMPTS = { sample_prompts: "Prompts to try before and after" };
const PROMPT_AND_ANSWER = { "columns.prompt": "Prompt", "columns.completion": "Answer" };
const OTHER_SHAPES = ["preference", "text", "tokens", "segments", "words", "sentence_pair"];
const BETTER = /(?<![a-z])(better|best|good|chosen|prefer|liked|winn|right|correct|approved)/i;
const WORSE = /(?<![a-z])(worse|worst|bad|rejected|disliked|los[ei]|wrong|incorrect|poor)/i;
const QUESTION = /(?<![a-z])(question|instruction|query|asked|prompt)/i;

const namesOf = (preview, ...contents) =>
  contents
    .flatMap((content) => preview.columns.filter((each) => each.content === content))
    .map(({ name }) => name);

/** The file's columns with sentences, in their order, and then its others. */
const likelyTexts = (preview) => namesOf(preview, "text", "labels", "lists", "numbers", "flags");

/** The same, with the longest first: a title or a code often comes before the text that it belongs to. */
function longestTexts(preview) {
  const length = (name) => {
    const at = preview.columns.findIndex((each) => each.name === name);
    return preview.rows.reduce((sum, row) => sum + row[at].length, 0);
  };
  const texts = namesOf(preview, "text").sort((one, other) => length(other) - length(one));
  return [...new Set([...texts, ...likelyTexts(preview)])];
}

const isTable = (preview, columns) => !preview.images && preview.columns.length >= columns;
const hasAnswers = ({ shape }) => Boolean(shape) && !OTHER_SHAPES.includes(shape);
const hasThumbs = (preview) =>
  hasAnswers(preview) &&
  Boolean(preview.feedback_column) &&
  preview.feedback_column !== preview.parts.completion;
export const hasPictures = (preview) => preview?.picture_column != null;
/** The first column that holds only pictures. There is none if they are inside conversations. */
export const pictureColumn = (preview) => namesOf(preview, "pictures")[0];

/** Whether the rows have prompts and answers apart from their pictures. */
function takesAnswers(preview) {
  const pictures = namesOf(preview, "pictures").length;
  if (hasPictures(preview) && !pictures) return false;
  return (hasAnswers(preview) && !preview.images) || isTable(preview, 2 + pictures);
}

/** Beside pictures, the prompt is a column of questions if there is one, and otherwise the picture alone. */
function withPicturePrompt(preview, parts) {
  const images = pictureColumn(preview);
  if (images === undefined || !parts.includes("prompt") || preview.parts.prompt) return {};
  const asks = ({ name }, at) =>
    QUESTION.test(name) || preview.rows.every((row) => /[?？]\s*$/.test(row[at]));
  const asking = likelyTexts(preview).length >= parts.length ? preview.columns.find(asks) : undefined;
  return { images, prompt: asking?.name ?? images };
}

/** Gives the parts the likeliest columns, in order. A part that the service finds by itself keeps its column. */
function guessed(preview, ...parts) {
  const seen = withPicturePrompt(preview, parts);
  const known = parts.map((part) => seen[part] ?? preview.parts[part]);
  const likely = parts.includes("text") ? longestTexts(preview) : likelyTexts(preview);
  const free = likely.filter((name) => !known.includes(name));
  const columns = Object.fromEntries(parts.map((part, at) => [part, known[at] ?? free.shift()]));
  return preview.columns.length ? { columns: { ...seen, ...columns } } : {};
}

/** The answers' names count for more than their order, since swapped answers would teach the opposite. */
function preferences(preview) {
  if (preview.shape === "preference") return {};
  const named = (words, taken) =>
    likelyTexts(preview).find((name) => name !== taken && name !== preview.parts.prompt && words.test(name));
  const rejected = named(WORSE);
  const parts = { chosen: named(BETTER, rejected), rejected, ...preview.parts };
  return guessed({ ...preview, parts }, "prompt", "chosen", "rejected");
}

function classifier(preview) {
  const column =
    preview.label_column ??
    [...namesOf(preview, "labels", "flags", "numbers"), preview.columns.at(-1)?.name][0];
  const isNumbers = column !== preview.label_column && namesOf(preview, "numbers").includes(column);
  const text = [preview.parts.text, preview.parts.prompt, ...longestTexts(preview)].find(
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

/** Of answers with thumbs, only the good ones are to be imitated. */
function answers(preview) {
  if (hasThumbs(preview)) return { columns: { train_if: preview.feedback_column } };
  return hasAnswers(preview) ? {} : guessed(preview, "prompt", "completion");
}

/** The service would read a column of pictures unless it is told not to. */
function textAnswers(preview) {
  const pictures = namesOf(preview, "pictures").map(String);
  const columns = preview.columns.filter(({ content }) => content !== "pictures");
  return { ...answers({ ...preview, columns }), ignore_columns: pictures.length ? pictures : undefined };
}

function thumbs(preview) {
  const { columns } = hasAnswers(preview) ? {} : guessed(preview, "prompt", "completion");
  return { columns: { ...columns, label: preview.feedback_column ?? namesOf(preview, "flags")[0] } };
}

// The grader to start from, by what the column of right answers holds.
const CONTAINS = { type: "string_check", operation: "ilike" };
const GRADERS = {
  numbers: { type: "number" },
  labels: CONTAINS,
  flags: CONTAINS,
  text: { type: "text_similarity" },
};

function checked(preview, spec) {
  const { columns } = preview.parts.messages ? {} : guessed(preview, "prompt");
  const others = preview.columns.filter(({ name, content }) => name !== columns?.prompt && content !== "pictures");
  const isUsed = ({ name }) => Object.values(preview.parts).includes(name);
  const right =
    others.find(({ name }) => name === preview.parts.completion) ?? others.findLast((c) => !isUsed(c));
  const usual = GRADERS[right?.content];
  return { columns, grader: spec.grader ?? (usual && { ...usual, reference: `{{item.${right.name}}}` }) };
}

export const GOALS = {
  see: {
    title: "Answer about pictures",
    about: "Read or describe a picture as your examples do.",
    takes: hasPictures,
    suggests: (preview) =>
      hasPictures(preview) && !preview.images && preview.shape !== "preference" && !hasThumbs(preview),
    isIn: ({ columns, objective = "sft", heads }) =>
      columns?.images && objective === "sft" && !columns.rejected && !heads,
    columns: { "columns.images": "Pictures", ...PROMPT_AND_ANSWER },
    start: answers,
    usual: { max_image_pixels: "Most pixels in a picture", train_vision: "Train the vision tower" },
    evaluation: "exact_match",
    models: "vision",
  },
  answer: {
    title: "Answer like this",
    about: "Reply to a prompt as your examples do.",
    takes: takesAnswers,
    suggests: (preview) =>
      hasAnswers(preview) && !hasThumbs(preview) && preview.parts.completion !== preview.label_column,
    isIn: ({ columns = {} }) => columns.completion ?? columns.messages,
    columns: PROMPT_AND_ANSWER,
    start: textAnswers,
    usual: TRY_PROMPTS,
    evaluation: "exact_match",
    models: "chat",
  },
  classify: {
    title: "Classify",
    about: "Give each text a label or a score.",
    takes: (preview) => isTable(preview, 2 + namesOf(preview, "pictures").length),
    suggests: (preview) =>
      preview.label_column !== null && !preview.images && preview.shape !== "preference" && !hasThumbs(preview),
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
    isIn: ({ columns, objective }) => columns?.rejected || ["dpo", "orpo", "simpo"].includes(objective),
    objectives: [
      {
        value: "dpo",
        title: "DPO",
        about: "The usual choice, for a model that can already write such answers.",
      },
      { value: "orpo", title: "ORPO", about: "Also learns to write the better answers." },
      { value: "simpo", title: "SimPO", about: "For answers of very different lengths." },
    ],
    columns: {
      "columns.prompt": "Prompt",
      "columns.chosen": "Better answer",
      "columns.rejected": "Worse answer",
    },
    start: preferences,
    canSee: true,
    usual: TRY_PROMPTS,
    models: "chat",
  },
  thumbs: {
    title: "Learn from thumbs",
    about: "Give more answers like the good ones, and fewer like the bad (KTO).",
    takes: (preview) => hasThumbs(preview) || (isTable(preview, 3) && namesOf(preview, "flags").length > 0),
    suggests: hasThumbs,
    isIn: ({ columns }) => columns?.label,
    objective: "kto",
    columns: { ...PROMPT_AND_ANSWER, "columns.label": "Thumb" },
    start: thumbs,
    canSee: true,
    usual: TRY_PROMPTS,
    models: "chat",
  },
  reward: {
    title: "Learn from a checker",
    about: "Try each prompt several times, and learn from a grader's rewards (GRPO).",
    takes: (preview) => isTable(preview, 1),
    isIn: ({ grader }) => grader,
    objective: "grpo",
    columns: { "columns.prompt": "Prompt" },
    start: checked,
    canSee: true,
    fields: { grader: "Grader" },
    usual: {
      max_completion_tokens: "Longest answer, in tokens",
      num_generations: "Answers to each prompt",
      ...TRY_PROMPTS,
    },
    evaluation: "grader",
    models: "chat",
  },
  teacher: {
    title: "Learn from a teacher",
    about: "Come close to a larger model on your examples (distillation).",
    takes: takesAnswers,
    isIn: (spec) => spec.teacher_model,
    objective: "distill",
    columns: PROMPT_AND_ANSWER,
    start: textAnswers,
    modelFields: { teacher_model: "Teacher" },
    usual: TRY_PROMPTS,
    evaluation: "exact_match",
    models: "chat",
  },
  continue: {
    title: "Continue text",
    about: "Write on in the style of your text.",
    takes: (preview) =>
      isTable(preview, 1) && (namesOf(preview, "text", "labels").length > 0 || !hasAnswers(preview)),
    suggests: ({ shape, images }) => !images && ["text", "tokens", "segments"].includes(shape),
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
    takes: (preview) => preview.images !== null || preview.has_images,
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

/** The name of the list in models.js that suits a goal and a file. */
export const modelListOf = (goal, preview) => (goal.canSee && hasPictures(preview) ? "vision" : goal.models);

export const firstGoal = (test) => Object.keys(GOALS).find((name) => test(GOALS[name]));

/** The goal that a spec shows by itself, if any. An objective says more than the columns do. */
export const goalIn = (spec) =>
  firstGoal(({ objective, isIn }) => objective && (objective === spec.objective || isIn(spec))) ??
  firstGoal(({ isIn }) => isIn(spec));
