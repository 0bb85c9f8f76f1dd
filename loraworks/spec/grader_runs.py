"""Trying a grader on one answer: the request and its result."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from loraworks.spec.fields import SettingsGroup
from loraworks.spec.graders import Grader


class GraderRun(SettingsGroup):
    """A grader, with an answer to try it on."""

    grader: Grader
    """The grader, as a spec has it."""
    model_sample: Annotated[str, Field(max_length=200_000)]
    """The answer's text, which templates read as `sample.output_text`."""
    item: dict[str, JsonValue] = {}
    """The dataset's row, which templates read as `item`."""
    tool_calls: Annotated[list[dict[str, JsonValue]], Field(max_length=128)] = []
    """The answer's tool calls, each with its `name` and `arguments`."""
    reasoning: Annotated[str, Field(max_length=200_000)] = ""
    """What a thinking model wrote before its answer."""


class GraderResult(BaseModel):
    """What a grader made of one answer."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    reward: float
    parts: dict[str, float]
    """The scores of a `multi` grader's graders, or the parts that a Python grader returned."""
    passed: bool | None
    """Whether the reward reaches the grader's `pass_threshold`, if it has one."""
    reason: str | None
    """What the grader found in the answer."""
    error: str | None
    """Why the grader failed, if it did. The reward is then 0."""
    timed_out: bool
    judge_tokens: int
    """The tokens that grading models read and generated."""
    seconds: float
    """How long grading took, without loading the grader."""
