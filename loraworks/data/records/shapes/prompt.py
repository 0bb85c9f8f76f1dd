"""Rows that are read only up to their answer, which they need not have: for GRPO, and for predictions."""

from dataclasses import replace
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import Record
from loraworks.data.records.shapes import conversation, gemini, hermes, multiple_choice, pair, xlam
from loraworks.data.records.shapes.shape import RowParts, Shape

ANY_ANSWER = "some answer"


def open_conversation(shape: Shape) -> Shape:
    """Return a shape that reads a conversation up to its last answer, which may be missing or empty."""

    def build(row: RowParts) -> Record:
        prompt = Record(row.read_messages("messages", row.take("messages"))).prompt_turns()
        return _prompt_of(
            conversation.complete(Record([*prompt, {"role": "assistant", "content": ANY_ANSWER}]), row)
        )

    return replace(shape, build=build)


def without_answer(shape: Shape, answer: Any = ANY_ANSWER) -> Shape:
    """Return a shape that reads no column of answers. `answer` is one of the form that `shape` takes."""

    def build(row: RowParts) -> Record:
        row.values["completion"] = answer
        return _prompt_of(shape.build(row))

    matches = shape.matches
    return replace(
        shape,
        name="prompt" if shape is pair.SHAPE else shape.name,
        build=build,
        required={part: known for part, known in shape.required.items() if part != "completion"},
        optional={part: known for part, known in shape.optional.items() if part != "reasoning"},
        matches=(lambda values: matches(values | {"completion": answer})) if matches else None,
    )


def _prompt_of(record: Record) -> Record:
    return replace(record, messages=record.prompt_turns())


def _to_answer(shape: Shape) -> Shape:
    """Return a shape whose records end where the model is to answer."""

    def build(row: RowParts) -> Record:
        messages = (record := _prompt_of(shape.build(row))).messages
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise RowError(
                "it has no question to answer. A prompt should end with a user's or a tool's turn."
            )
        return record

    return replace(shape, build=build)


# GRPO's. Choices in the columns A, B and so on are not among them, since such columns may be the grader's.
SHAPES = tuple(
    map(
        _to_answer,
        (
            hermes.SHAPE,
            open_conversation(conversation.SHAPE),
            open_conversation(gemini.SHAPE),
            xlam.SHAPE,
            without_answer(multiple_choice.SHAPES[0]),
            without_answer(pair.SHAPE),
        ),
    )
)
