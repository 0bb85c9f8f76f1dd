"""The settings for evaluations and early stopping."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, GetJsonSchemaHandler, model_validator

from loraworks.spec.columns import Columns
from loraworks.spec.data import PROMPT_COLUMNS, Dataset
from loraworks.spec.fields import Column, Count, FieldError, Label, Name, NonNegative, SettingsGroup, UploadId
from loraworks.spec.graders import Grader
from loraworks.spec.patterns import Pattern


class ForKinds:
    """Marks a field of `Evaluation` that only some kinds of evaluation accept."""

    def __init__(self, *kinds: str) -> None:
        self.kinds = kinds

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(schema) | {"x-only-with": {"kind": list(self.kinds)}}


_ON_A_FILE = ForKinds("perplexity", "exact_match", "tool_call", "multiple_choice", "classification", "grader")


class EarlyStopping(SettingsGroup):
    """Stops the run when the held-out loss no longer improves, and exports the best step."""

    patience: Count = 3
    """The run stops after this many evaluations in a row without a new best held-out loss."""
    min_delta: NonNegative = 0
    """The smallest decrease in held-out loss that counts as an improvement."""


class Evaluation(SettingsGroup):
    """An evaluation that is run on both the base model and the trained model."""

    name: Label | None = None
    """The evaluation's name in the report. It defaults to its `kind`."""
    kind: Literal[
        "perplexity", "exact_match", "tool_call", "multiple_choice", "classification", "grader", "harness"
    ]
    """What is measured. `classification` and `multiple_choice` give an accuracy, `exact_match` the share of
    right answers, and `grader` a mean reward."""
    path: Annotated[Name | None, _ON_A_FILE] = None
    """The file, archive or folder to evaluate on."""
    id: Annotated[UploadId | None, _ON_A_FILE] = None
    """The id of an upload to evaluate on."""
    columns: Annotated[Columns | None, _ON_A_FILE] = None
    """Overrides the job's `columns` for this file."""
    max_examples: Count | None = None
    """Evaluate only this many rows, from the start of the file."""
    answer_pattern: Annotated[Pattern | None, ForKinds("exact_match")] = None
    """A regular expression that extracts the final answer. Its last match is compared, or that match's first
    group if it has one."""
    max_new_tokens: Annotated[Count, Field(le=32_768), ForKinds("exact_match", "tool_call", "grader")] = 256
    """The most tokens that the model may generate for one answer."""
    grader: Annotated[Grader | None, ForKinds("grader")] = None
    """The [grader](graders.md) that scores each answer. It defaults to the job's."""
    choices_column: Annotated[Column, ForKinds("multiple_choice")] = "choices"
    """The column that lists the possible answers. A row's answer may be the text of a choice, its letter, or
    its index from 0."""
    head: Annotated[Label | None, ForKinds("classification")] = None
    """The head whose predictions are scored. A model without heads predicts whichever of the file's answers
    it finds most likely."""
    tasks: Annotated[
        Annotated[list[Label], Field(min_length=1, max_length=100)] | None, ForKinds("harness")
    ] = None
    """The names of the lm-evaluation-harness tasks to run."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, field in Evaluation.model_fields.items():
            limits = [mark.kinds for mark in field.metadata if isinstance(mark, ForKinds)]
            if limits and self.kind not in limits[0] and self.differs(name):
                raise FieldError(name, f"does not apply to the kind {self.kind}. Leave it out.")
        if self.kind == "grader" and self.columns:
            for part in self.columns.model_dump(exclude_none=True, exclude=PROMPT_COLUMNS):
                raise FieldError(
                    f"columns.{part}", "is no part of a prompt. A grader reads it as {{item.NAME}}."
                )
        if self.kind == "harness" and not self.tasks:
            raise FieldError("tasks", "is missing. Name the harness's tasks, such as [arc_easy].")
        if self.kind != "harness" and (self.path is None) == (self.id is None):
            raise FieldError("path", "or id must name the file to evaluate on. Set one.")
        return self

    @property
    def title(self) -> str:
        return self.name or self.kind

    def dataset(self) -> Dataset | None:
        return None if self.kind == "harness" else Dataset(path=self.path, id=self.id, columns=self.columns)
