"""The shapes of a row to predict on. They are training's own, so that the model reads what it learnt from,
except that a row needs no answer."""

from dataclasses import replace

from loraworks.data.records.shapes import (
    conversation,
    gemini,
    hermes,
    multiple_choice,
    pair,
    sentence_pair,
    squad,
    text,
    token_ids,
    words,
    xlam,
)
from loraworks.data.records.shapes.prompt import ANY_ANSWER, open_conversation, without_answer
from loraworks.data.records.shapes.shape import Shape, names
from loraworks.predictions.trained_run import TrainedRun
from loraworks.spec import Columns

_TEXT = replace(text.SHAPE, required={"text": names("text", "prompt")})
# Their columns could also be those of a plain prompt, so they are tried only if training had them. Each
# comes with an answer in the form that it takes.
_SPECIAL = (
    (xlam.SHAPE, [{"name": "tool", "arguments": {}}]),
    (squad.SHAPE, [ANY_ANSWER]),
    *((shape, ANY_ANSWER) for shape in multiple_choice.SHAPES),
)
_TRAINING_ONLY = {"chosen", "rejected", "reasoning", "label", "labels", "loss_mask", "train_if", "skip_if"}


def reads_conversations(run: TrainedRun) -> bool:
    """Say whether rows are read as conversations. A text to go on from is one with a single turn."""
    return run.chat or not run.heads


def reads_answers(run: TrainedRun) -> bool:
    """Say whether a head judges the answer too, as a reward model does."""
    return run.chat and any(head.pooling in ("last", "mean") for head in run.head_settings)


def input_shapes(run: TrainedRun) -> tuple[Shape, ...]:
    """Return the shapes that a row may have, the specific ones first."""
    trained = set(run.inputs.shapes)
    if not reads_conversations(run):
        has_pairs = not trained or sentence_pair.SHAPE.name in trained  # the first release recorded none
        pairs = (sentence_pair.SHAPE, sentence_pair.RELEVANCE) if has_pairs else ()
        if trained == {sentence_pair.SHAPE.name}:
            return pairs
        if any(head.level == "token" for head in run.head_settings):
            return (*pairs, words.IN_TEXT, _TEXT, words.SHAPE, token_ids.SHAPE)
        return (*pairs, _TEXT, token_ids.SHAPE)
    whole = [conversation.SHAPE, gemini.SHAPE]
    answered = [*(each for each in _SPECIAL if each[0].name in trained), (pair.SHAPE, ANY_ANSWER)]
    if reads_answers(run):
        return (pair.AFTER_MESSAGES, hermes.SHAPE, *whole, *(shape for shape, _ in answered))
    if not run.heads:
        whole = [open_conversation(shape) for shape in whole]
    return (hermes.SHAPE, *whole, *(without_answer(*each) for each in answered))


def input_columns(run: TrainedRun, given: Columns | None) -> Columns:
    """Return the `columns` setting to read the file with: the given one, or else training's."""
    unread = _TRAINING_ONLY if reads_answers(run) else {*_TRAINING_ONLY, "completion"}
    parts = (given or run.inputs.columns or Columns()).model_dump(exclude_none=True, exclude=unread)
    other, own = ("text", "prompt") if reads_conversations(run) else ("prompt", "text")
    if other in parts:
        parts[own] = parts.pop(other)
    return Columns(**parts)
