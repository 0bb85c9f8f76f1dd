"""The settings that say which data a job learns from, and how it is read."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from loraworks.spec.columns import Columns
from loraworks.spec.fields import (
    AutoCount,
    AutoWeight,
    Column,
    ColumnName,
    Count,
    Encoding,
    FieldError,
    Fraction,
    Label,
    Name,
    Number,
    Positive,
    Revision,
    Role,
    SettingsGroup,
    Text,
    UploadId,
    Whole,
    expect,
    refuse_repeats,
)
from loraworks.spec.grader_templates import Variable
from loraworks.spec.objectives import OBJECTIVES, ObjectiveName, Rows, objectives_for
from loraworks.spec.tags import Tag
from loraworks.spec.template_kwargs import TemplateKwargs

PROMPT_COLUMNS = set(
    "prompt input passage choices system history messages images tools train_if skip_if".split()
)


class Filter(SettingsGroup):
    """Rules that drop rows from the training data. The report counts the rows that each rule drops."""

    min_chars: Count | None = None
    """Drop rows that have fewer characters than this, counted over all their turns."""
    max_chars: Count | None = None
    """Drop rows that have more characters than this, counted over all their turns."""
    drop_duplicates: bool = False
    """Drop rows that repeat an earlier row, ignoring case and whitespace."""
    max_repetition: Fraction | None = None
    """Drop rows with a repetitive answer, where more than this share of word trigrams are repeats."""
    score_column: Column | None = None
    """The column of numbers that `min_score` is compared with."""
    min_score: Number | None = None
    """Drop rows whose score is lower than this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.score_column is None) != (self.min_score is None):
            raise FieldError("score_column", "and min_score must be set together. Set both.")
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise FieldError("min_chars", "is above max_chars, so no row could pass.")
        return self


class Curriculum(SettingsGroup):
    """Train on easy examples first."""

    difficulty_column: Column | None = None
    """A column of numbers, where lower means easier. Without it, shorter examples count as easier."""
    stages: Annotated[int, Field(ge=2, le=1000)] = 3
    """The number of difficulty levels that the examples are grouped into."""


class Dataset(SettingsGroup):
    """One dataset of a mix. Give one of `path`, `id` and `name`."""

    path: Name | None = None
    """A file, archive or folder, like `dataset_path`."""
    id: UploadId | None = None
    """The id of an upload, like `dataset_id`."""
    name: Name | None = None
    """A hub dataset, like `dataset_name`."""
    config: Name | None = None
    """The hub dataset's configuration, like `dataset_config`."""
    split: Name | None = None
    """The split to read, like `dataset_split`."""
    revision: Revision | None = None
    """The hub dataset's branch, tag or commit, like `dataset_revision`."""
    columns: Columns | None = None
    """Replaces `columns` for this dataset."""
    weight: Positive | None = None
    """Its share of each epoch's examples, relative to the other weights. Set it on all datasets or none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for value in (self.path, self.id, self.name)) != 1:
            raise ValueError("should have exactly one of path, id and name")
        return self


class Head(SettingsGroup):
    """An output that is trained on a column of labels. A row with no label adds nothing to its loss."""

    name: Label
    """The head's name in the metrics and in the export."""
    kind: Literal["classification", "multi_label", "regression", "vector"]
    """What it predicts: one label, any number of labels, a number, or a list of numbers."""
    column: Column
    """The column that holds its labels."""
    weight: Positive = 1
    """The factor by which its loss is multiplied."""
    level: Literal["example", "token"] = "example"
    """With `token`, a cell is a list: a label for each word of a text, or for each of `input_ids`."""
    pooling: Literal["auto", "prompt", "last", "first", "mean"] = "auto"
    """Which hidden states it reads. `auto` is `mean` on an encoder. On a decoder it is `prompt`, which
    is the last token before the last answer."""
    labels: Annotated[list[Name], Field(min_length=1, max_length=100_000)] | None = None
    """The labels, in order. A cell may then hold a label's index from 0. By default, the labels are
    those that the training data has."""

    @field_validator("kind", mode="before")
    @classmethod
    def _hyphen(cls, value: Any) -> Any:
        return "multi_label" if value == "multi-label" else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in ("next_token", "router", "preference"):
            raise FieldError("name", f"cannot be {self.name}, which is another loss's name.")
        if self.labels and not self.has_labels:
            raise FieldError("labels", f"does not apply to the kind {self.kind}. Leave it out.")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise FieldError("labels", "has a label twice.")
        if self.level == "token" and self.pooling != "auto":
            raise FieldError("pooling", "does not apply to level=token, which reads each token.")
        return self

    @property
    def has_labels(self) -> bool:
        return self.kind in ("classification", "multi_label")


class DataSpec(SettingsGroup):
    """The settings about data. They are all that `loraworks data` needs."""

    dataset_path: Annotated[
        Name | None, Tag.PRETRAINED | Tag.FREE_ON_RESUME | Tag.PER_MACHINE | Tag.NOT_IN_CACHE_KEY
    ] = None
    """A file, archive or folder. Through the API it must lie inside the server's data roots."""
    dataset_id: Annotated[UploadId | None, Tag.PRETRAINED | Tag.FREE_ON_RESUME | Tag.NOT_IN_CACHE_KEY] = None
    """The id of an upload to `POST /api/v1/datasets`."""
    dataset_name: Annotated[Name | None, Tag.TEXT | Tag.NOT_IN_CACHE_KEY] = None
    """A hub dataset as `owner/name`, or `wikitext`."""
    dataset_config: Annotated[Name | None, Tag.TEXT] = None
    """The hub dataset's configuration."""
    dataset_split: Annotated[Name | None, Tag.TEXT] = None
    """The split to read from a hub or `save_to_disk` dataset. The default is `train`."""
    dataset_revision: Annotated[Revision | None, Tag.TEXT | Tag.NOT_IN_CACHE_KEY] = None
    """The branch, tag or commit of a hub dataset. The default is `main`. A job resolves it to a commit when
    it first runs, and keeps to that commit from then on."""
    datasets: Annotated[
        Annotated[list[Dataset], Field(min_length=1, max_length=100)] | None,
        Tag.TEXT | Tag.PER_MACHINE | Tag.NOT_IN_CACHE_KEY,
    ] = None
    """Several datasets to train on together, optionally mixed by weight."""
    eval_dataset_path: Annotated[
        Name | None, Tag.PRETRAINED | Tag.FREE_ON_RESUME | Tag.PER_MACHINE | Tag.NOT_IN_CACHE_KEY
    ] = None
    """A separate file of held-out (validation) data. Without it, part of the training data is held out."""
    eval_dataset_id: Annotated[
        UploadId | None, Tag.PRETRAINED | Tag.FREE_ON_RESUME | Tag.NOT_IN_CACHE_KEY
    ] = None
    """The id of an upload to use as held-out (validation) data."""
    eval_fraction: Annotated[
        Literal["auto"] | Fraction,
        expect('"auto" or a number from 0 to below 1'),
        Tag.PRETRAINED | Tag.NOT_IN_CACHE_KEY,
    ] = "auto"
    """The share of the data that is held out for validation, or 0 for none. `auto` is a tenth, up to 200
    examples, and [less with heads](good-results.md#the-held-out-split)."""
    columns: Annotated[Columns | None, Tag.PRETRAINED] = None
    """Names the columns to learn from, if they are not detected or are detected wrongly."""
    ignore_columns: Annotated[list[ColumnName], Field(max_length=1000), Tag.TEXT | Tag.FREE_ON_RESUME] = []
    """Columns, or nested keys such as `messages.rating`, that have no bearing on what is learnt. They are
    not read, and do not stop the job."""
    roles: Annotated[dict[Name, Role], Field(max_length=100), Tag.TEXT] = {}
    """Maps the data's role names to `system`, `user`, `assistant` or `tool`."""
    encoding: Annotated[Encoding | None, Tag.PRETRAINED] = None
    """The encoding of text files that are not UTF-8 and have no byte-order mark."""
    user_marker: Annotated[Name | None, Tag.GENERATIVE] = None
    """The text that starts a user's turn. With `assistant_marker`, it makes text be read as a transcript."""
    assistant_marker: Annotated[Name | None, Tag.GENERATIVE] = None
    """The text that starts an assistant's turn in a transcript."""
    skip_invalid_rows: Annotated[bool, Tag.PRETRAINED] = False
    """Drop invalid rows and count them in the report. By default, an invalid row is an error."""
    system_prompt: Annotated[Text | None, Tag.GENERATIVE] = None
    """A system prompt that is added to every conversation that has none."""
    chat_template: Annotated[Text | None, Tag.DECODER] = None
    """Jinja text that replaces the model's chat template."""
    chat_template_kwargs: Annotated[TemplateKwargs, Tag.DECODER] = {}
    """Variables for the chat template, such as `enable_thinking: false`. They become the defaults of the
    exported template, and a row's own `chat_template_kwargs` override them."""
    train_on: Annotated[Literal["assistant", "last_assistant", "all"], Tag.GENERATIVE] = "assistant"
    """Which turns of a conversation are trained."""
    max_seq_length: Annotated[AutoCount, Tag.TEXT] = "auto"
    """The maximum length of a sequence, in tokens. `auto` is the model's context length, up to 8,192."""
    overlong: Annotated[Literal["truncate", "drop", "error"], Tag.TEXT] = "truncate"
    """What happens to a conversation that is longer than `max_seq_length`."""
    block_size: Annotated[AutoCount, Tag.DECODER] = "auto"
    """Plain text is cut into blocks of this many tokens. `auto` is 1,024, or `max_seq_length` if less."""
    max_image_pixels: Annotated[Count | None, Tag.DECODER] = None
    """A picture in a conversation is scaled down to about this many pixels at most, which bounds its tokens.
    By default, the [model's processor decides](vision.md#the-size-of-a-picture)."""
    objective: Annotated[ObjectiveName, Tag.TEXT] = "auto"
    """What the model learns from the data. `auto` is `grpo` if there is a `grader`, `distill` if there is a
    `teacher_model`, `dpo` for preference pairs, `kto` for answers with a true-or-false label, and otherwise
    `sft` (supervised fine-tuning). See [Objectives](objectives.md)."""
    orpo_prompt_loss: Annotated[bool, Tag.DECODER] = True
    """ORPO's next-token loss covers the prompt as well as the chosen answer, as it does in TRL. With `false`,
    it covers only the answer."""
    heads: Annotated[list[Head], Field(max_length=64), Tag.DECODER | Tag.ENCODER] = []
    """Classification or regression heads. Each learns a column of labels, and is trained with the next-token
    loss or in place of it."""
    next_token_weight: Annotated[AutoWeight, Tag.TEXT] = "auto"
    """The weight of the next-token loss, or 0 to turn it off. `auto` is 1 for `sft` and `orpo`, and 0 for the
    other objectives and on an encoder."""
    new_tokens: Annotated[list[Name], Field(max_length=10_000), Tag.TEXT | Tag.ADAPTER_SHAPE] = []
    """Tokens to add to the vocabulary. Their embeddings are trained, and the other embeddings stay frozen."""
    filter: Annotated[Filter | None, Tag.TEXT] = None
    """Rules that drop low-quality rows from the training data."""
    curriculum: Annotated[Curriculum | None, Tag.TEXT] = None
    """Orders the examples from easy to hard."""
    shuffle: Annotated[bool, Tag.ANY_MODEL | Tag.NOT_IN_CACHE_KEY] = True
    """Shuffle the examples at the start of each epoch."""
    seed: Annotated[Whole, Tag.ANY_MODEL | Tag.NOT_IN_CACHE_KEY] = 42
    """The seed for the held-out split, the order of examples, the adapter's initial weights and dropout."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        sources = [n for n in ("dataset_path", "dataset_id", "dataset_name", "datasets") if getattr(self, n)]
        if not sources:
            raise FieldError("dataset_path", "is missing. Set it, or dataset_id, dataset_name or datasets.")
        held_out = [n for n in ("eval_dataset_path", "eval_dataset_id") if getattr(self, n)]
        held_out += ["eval_fraction"] if self.eval_fraction not in ("auto", 0) else []
        for names in (sources, held_out):
            if len(names) > 1:
                raise FieldError(names[0], f"and {names[1]} cannot go together. Keep one.")
        for name in ("dataset_config", "dataset_split", "dataset_revision") if self.datasets else ():
            if getattr(self, name):
                raise FieldError(name, "does not apply to a mix. Set it on the entry in datasets.")
        if len({entry.weight is None for entry in self.datasets or ()}) > 1:
            raise FieldError("datasets", "needs a weight on every entry, or on none.")
        if (self.user_marker is None) != (self.assistant_marker is None):
            raise FieldError("user_marker", "and assistant_marker must be set together. Set both.")
        if self.user_marker and len({self.user_marker.strip(), str(self.assistant_marker).strip(), ""}) < 3:
            raise FieldError("user_marker", "and assistant_marker must differ, and not be blank.")
        for name in ("max_seq_length", "block_size"):
            if getattr(self, name) != "auto" and getattr(self, name) < 4:
                raise FieldError(name, "should be at least 4 tokens.")
        refuse_repeats("heads", [head.name for head in self.heads])
        refuse_repeats("new_tokens", self.new_tokens)
        if self.heads and self.block_size != "auto":
            raise FieldError("block_size", "cannot go with heads, whose texts are not cut into blocks.")
        self._check_labels()
        self._check_prompts()
        return self

    def _check_labels(self) -> None:
        if not self.asks_for_labels():
            return
        if (objective := self.requested_objective()) not in ("auto", *objectives_for(Rows.LABELLED)):
            raise FieldError("objective", f"is {objective}, but columns.label is for kto. Change one.")
        if self.heads:
            raise FieldError("heads", "cannot go with KTO. A head names its own column of labels.")
        if self.train_on == "all":
            raise FieldError(
                "train_on", "cannot be all with KTO, which judges the last answer. Leave it out."
            )

    def requested_objective(self) -> str:
        """Return the objective that the settings ask for, or `auto` if that is left to the data."""
        implied = (name for name, each in OBJECTIVES.items() if getattr(self, each.required or "", None))
        return next(implied, "auto") if self.objective == "auto" else self.objective

    def _check_prompts(self) -> None:
        if not self.reads_prompts():
            return
        for name in ("train_on", "next_token_weight", "block_size", "user_marker"):
            if self.differs(name) and getattr(self, name) != 0:
                raise FieldError(name, "cannot go with GRPO, which trains only the answers that it samples.")
        for columns in filter(None, (dataset.columns or self.columns for dataset in self.all_datasets())):
            for part in columns.model_dump(exclude_none=True, exclude=PROMPT_COLUMNS):
                raise FieldError(
                    f"columns.{part}",
                    "cannot go with GRPO, which reads only prompts. Leave it out. The grader can read any "
                    "column as {{item.NAME}}.",
                )

    def reads_prompts(self) -> bool:
        """Say whether each row is a prompt for the model to answer, with columns for a grader."""
        return self.requested_objective() in objectives_for(Rows.PROMPTS)

    def graded_columns(self) -> list[Variable]:
        """Return what the grader's templates read of each prompt's row. The data settings have no grader."""
        return []

    def asks_for_labels(self) -> bool:
        """Say whether the settings say that each answer has a true-or-false label."""
        columns = (dataset.columns or self.columns for dataset in self.all_datasets())
        return self.objective in objectives_for(Rows.LABELLED) or any(each and each.label for each in columns)

    def scores_choices(self) -> bool:
        """Say whether the job has a `multiple_choice` evaluation. The data settings alone have none."""
        return False

    def fits_heads(self) -> bool:
        """Say whether there are heads that start from a fit, and a held-out split that follows labels."""
        return bool(self.heads)

    def training_datasets(self) -> list[Dataset]:
        """Return the training data as a list of datasets, however it was given."""
        return self.datasets or [
            Dataset(
                path=self.dataset_path,
                id=self.dataset_id,
                name=self.dataset_name,
                config=self.dataset_config,
                split=self.dataset_split,
                revision=self.dataset_revision,
            )
        ]

    def eval_dataset(self) -> Dataset | None:
        if self.eval_dataset_path or self.eval_dataset_id:
            return Dataset(path=self.eval_dataset_path, id=self.eval_dataset_id)
        return None

    def all_datasets(self) -> Iterator[Dataset]:
        yield from self.training_datasets()
        if held_out := self.eval_dataset():
            yield held_out
