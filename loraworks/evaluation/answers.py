"""What each model made of each row of an evaluation, and writing that down with the mistakes first."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from loraworks.data.records.pictures import with_picture_names
from loraworks.data.records.record import Record
from loraworks.data.rendering.responses import Response
from loraworks.errors import encodable
from loraworks.formats import outputs
from loraworks.formats.evaluation import MAX_VALUE_CHARS, EvaluationRow
from loraworks.grading.samples import Grade


@dataclass(frozen=True)
class Answer:
    """One model's answer to one row. The values are JSON, in a form that depends on the evaluation."""

    place: str
    input: Any
    expected: Any
    given: Any
    correct: bool | None  # None if `given` is a perplexity
    grade: Grade | None = None


def input_of(record: Record, *, with_answer: bool = False) -> Any:
    """Return what the model reads of a record, in the form that `predict` takes."""
    if record.messages is not None:
        return list(map(with_picture_names, record.messages if with_answer else record.prompt_turns()))
    if record.text_pair is not None:
        return {"text": record.text, "text_pair": record.text_pair}
    return record.input_ids if record.text is None else record.text


def shown(response: Response) -> Any:
    """Return an answer as the rows of an evaluation show it: its text, with its tool calls if it has any."""
    text, calls = response.answer.strip(), list(map(asdict, response.tool_calls))
    return {"content": text, "tool_calls": calls} if calls else text


def write_rows(path: Path, base: Sequence[Answer], result: Sequence[Answer]) -> None:
    """Write a line for each row: the result's mistakes first, led by those that the base did not make.

    Where nothing is right or wrong, the highest perplexity comes first. With a grader, the lowest
    reward does.
    """

    def rank(pair: tuple[Answer, Answer]) -> tuple[float, ...]:
        before, after = pair
        if after.grade:
            return (after.grade.reward,)
        return (-after.given,) if after.correct is None else (after.correct, not before.correct)

    with path.open("w", encoding="utf-8") as file:
        for before, after in sorted(zip(base, result, strict=True), key=rank):
            whole = {"input": after.input, "expected": after.expected}
            whole |= {"base": before.given, "result": after.given}
            kept = {name: _shortened(value) for name, value in whole.items()}
            row = EvaluationRow.model_construct(
                place=encodable(after.place),
                base_correct=before.correct,
                result_correct=after.correct,
                shortened=any(kept[name] is not value for name, value in whole.items()),
                **kept,
                **_rewards(before.grade, after.grade),
            )
            file.write(outputs.to_json(dict(row)) + "\n")


def _rewards(before: Grade | None, after: Grade | None) -> dict[str, Any]:
    if not (before and after):
        return {}
    return {
        "base_reward": before.reward,
        "result_reward": after.reward,
        "reason": after.error or after.reason,
    }


def _shortened(value: Any) -> Any:
    """Return the value itself, or the start of its text, so that any row fits in a page of the API."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= MAX_VALUE_CHARS else text[:MAX_VALUE_CHARS]
