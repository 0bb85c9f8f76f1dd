"""What a grader is given, and what it gives back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from loraworks.data.readers.json_files import parse_json
from loraworks.data.readers.rows import RowError
from loraworks.data.records.calls import ToolCall
from loraworks.system.strict_json import strict_json

Item = Mapping[str, Any]  # a dataset's row, by column
Poll = Callable[[], object]  # is called while a grader works, and may raise to stop it


@dataclass(frozen=True)
class Sample:
    """One answer of the model that is being graded."""

    text: str  # without its reasoning and its tool calls
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""

    @cached_property
    def fields(self) -> dict[str, Any]:
        """What templates and Python graders know as `sample`, in OpenAI's shape."""
        text = self.text.strip()
        calls = [
            {
                "id": f"call_{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(self.tool_calls)
        ]
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        fields = {"output_text": text, "output_tools": calls, "output_reasoning": self.reasoning.strip()}
        try:
            as_json = {"output_json": read_json(text)}
        except RowError:
            as_json = {}
        return fields | as_json | {"choices": [{"index": 0, "message": message}]}


def read_json(text: str) -> Any:
    """Parse a text as JSON, or raise a `RowError` that is worded to follow the text's name."""
    try:
        strict_json(value := parse_json(text))
    except ValueError:
        raise RowError("has a number that is not finite, or text that is not valid Unicode.") from None
    return value


@dataclass(frozen=True)
class Grade:
    """The reward for one answer. If the grader failed on it, the reward is 0 and `error` says why."""

    reward: float
    parts: dict[str, float] = field(default_factory=dict)  # a multi grader's or a function's own scores
    reason: str | None = None  # what the grader found, for a person who tries it
    error: str | None = None
    timed_out: bool = False
    judge_tokens: int = 0  # that a grading model read and generated

    def passes(self, threshold: float) -> bool:
        return not self.error and self.reward >= threshold

    @classmethod
    def failed(cls, error: str, *, timed_out: bool = False) -> "Grade":
        """`error` is worded to follow the grader's name, and has no full stop."""
        return cls(0.0, error=error, timed_out=timed_out)

    @classmethod
    def late(cls, seconds: float) -> "Grade":
        return cls.failed(f"did not finish within {seconds:g} seconds", timed_out=True)
