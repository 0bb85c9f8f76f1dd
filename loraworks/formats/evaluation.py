"""The results of evaluations, as `report.json`, an evaluation job and `evaluations/` store them."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, JsonValue

from loraworks.formats import outputs

FORMAT = 1  # of the files in `evaluations/`
MAX_VALUE_CHARS = 32_000  # of a row's input and of each of its answers


@dataclass(frozen=True)
class Score:
    """A measured value with its 95% confidence interval. The harness gives some values no interval."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class ClassScore:
    """How well the trained model does on one label. `support` counts the times that it was expected."""

    label: str
    support: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Confusion:
    """How often the trained model gave one label where another was expected."""

    expected: str
    predicted: str
    count: int


@dataclass(frozen=True)
class EvaluationResult:
    """One metric, measured on the base model and on the trained model."""

    name: str
    kind: str
    measure: str
    examples: int | None
    base: Score
    result: Score
    # Only a classification has these, and they are the trained model's.
    macro_f1: float | None = None
    classes: list[ClassScore] | None = None  # the lowest F1 first
    confusions: list[Confusion] | None = None  # the commonest first


class EvaluationRow(BaseModel):
    """One row of an evaluation's file, with what the base model and the trained model made of it."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    format_version: int = FORMAT
    place: str
    """The row's file and line."""
    input: JsonValue
    """A text, a sentence pair, or the messages before the answer."""
    expected: JsonValue
    base: JsonValue
    """The base model's answer. In a `perplexity` evaluation, it is the row's perplexity."""
    result: JsonValue
    base_correct: bool | None
    result_correct: bool | None
    """Null in a `perplexity` evaluation, where no answer is right or wrong."""
    base_reward: float | None = None
    result_reward: float | None = None
    """Only a `grader` evaluation has rewards."""
    reason: str | None = None
    """What the grader found in the result's answer, or why it failed."""
    shortened: bool
    """Whether the input or an answer was cut to 32,000 characters in this record."""


def rows_file(name: str) -> str:
    """Return the path, in a job's output, of the rows of the evaluation with this name."""
    return f"{outputs.EVALUATIONS}/{name}.jsonl"


def evaluation_names(files: Iterable[str]) -> list[str]:
    """Return the names of the evaluations whose rows are among these files of `evaluations/`."""
    return sorted(name.removesuffix(".jsonl") for name in files if name.endswith(".jsonl") and name[0] != ".")


def classes_file(name: str) -> str:
    return f"{outputs.EVALUATIONS}/{name}.classes.json"
