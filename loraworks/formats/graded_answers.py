"""`graded_answers.jsonl`, which has a line with a few graded answers for each step of a GRPO run."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from loraworks.formats import outputs

FORMAT = 1
KEPT_ANSWERS = 4
MAX_TEXT_CHARS = 4000

_STEP = re.compile(rb'"step": (\d+)')


class GradedAnswer(BaseModel):
    """One sampled answer, with what the grader made of it."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    text: str
    """The answer, followed by a line for each tool call."""
    reasoning: str | None
    """What a thinking model generated ahead of its answer."""
    reward: float
    parts: dict[str, float]
    """The score from each grader of a `multi` grader, or those that a Python grader names."""
    reason: str | None
    """What the grader found, or why it failed."""
    advantage: float
    """How many standard deviations the reward is above its group's mean."""
    tokens: int
    truncated: bool
    """Whether the answer reached its limit of tokens before it ended."""


class GradedGroup(BaseModel):
    """One prompt of a step, with its best answer, its worst, and up to two between them. A text of over 4,000
    characters has lost its middle."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    format_version: int = FORMAT
    step: int
    dataset: str
    row: int
    """The prompt's row in its dataset, counted from 0."""
    prompt: str
    """The prompt as the model read it, with the chat template applied."""
    answers: list[GradedAnswer]
    """The highest reward first."""


def shortened(text: str) -> str:
    """Return the text, or its two ends if it is too long to keep."""
    half = MAX_TEXT_CHARS // 2
    return text if len(text) <= MAX_TEXT_CHARS else f"{text[:half]} [...] {text[-half:]}"


def with_steps(lines: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its step, without parsing it. A line that a crash cut short is left out."""
    for line in lines:
        if line.endswith(b"\n") and (found := _STEP.search(line, 0, 100)):
            yield int(found[1]), line


def keep_steps_up_to(last: int, output: Path) -> None:
    """Start a run's file again, with the lines of the steps that its checkpoint has done."""
    (target := output / outputs.GRADED_ANSWERS).touch()
    with target.open("rb") as earlier, outputs.published(target) as path, path.open("wb") as kept:
        kept.writelines(line for step, line in with_steps(earlier) if step <= last)
