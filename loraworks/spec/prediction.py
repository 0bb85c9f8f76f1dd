"""The options of a prediction. This module imports no torch, so that the API can check a request."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, field_validator

from loraworks.errors import SpecError, did_you_mean
from loraworks.spec.columns import Columns
from loraworks.spec.fields import Count, Encoding, Name, Revision, Role, SettingsGroup, Text
from loraworks.spec.job import Spec
from loraworks.spec.template_kwargs import TemplateKwargs

OutputFormat = Literal["csv", "tsv", "jsonl", "chat"]
SUFFIXES: dict[OutputFormat, str] = {"csv": ".csv", "tsv": ".tsv", "jsonl": ".jsonl", "chat": ".jsonl"}
TopLabels = Annotated[Count, Field(le=1000)]


class TrainedInputs(BaseModel):
    """How a run read its training data, so that a file to predict on is read in the same way."""

    shapes: list[str] = []  # their names
    columns: Columns | None = None
    ignore_columns: list[str] = []
    roles: dict[str, Role] = {}


class BaseModelSettings(SettingsGroup):
    """The settings of a prediction by a model that no run has trained. They mean what they do in a spec."""

    base_model: Name
    base_model_revision: Revision | None = None
    quantization: Literal["none", "8bit", "4bit"] = "none"
    mixed_precision: Literal["auto", "bf16", "fp16", "no"] = "auto"
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    system_prompt: Text | None = None
    chat_template_kwargs: TemplateKwargs = Field(default_factory=dict)
    max_image_pixels: Count | None = None

    @field_validator("mixed_precision", mode="before")
    @classmethod
    def _yaml_no(cls, value: object) -> object:
        return "no" if value is False else value

    def spec(self, file: Mapping[str, str | None]) -> Spec:
        """Return the job's spec. `file` has the `dataset_path` or the `dataset_id` of the rows to answer."""
        return Spec.parse(
            {**self.model_dump(include=set(BaseModelSettings.model_fields)), **file, "use_tf32": False}
        )


class PredictionOptions(SettingsGroup):
    """How a file is read, what is predicted for its rows, and how they are written."""

    columns: Columns | None = None
    """The columns that the model reads, if the file does not have those of the training data."""
    encoding: Encoding | None = None
    """The encoding of a text file that is not UTF-8 and has no byte-order mark."""
    format: Literal["auto"] | OutputFormat = "auto"
    """`auto` is CSV for a CSV file or a workbook, TSV for a TSV file, and JSONL otherwise. `chat` is JSONL
    that has only each row's conversation, ending in the model's answer."""
    top_labels: TopLabels | None = None
    """Adds a column with the probabilities of each head's likeliest labels, up to this many."""
    generate: bool = False
    """Also generate text, with a run that has heads. A run without heads always does."""
    max_new_tokens: Annotated[Count, Field(le=32_768)] = 256
    """The most tokens that the model may generate for one row."""

    def options(self) -> "PredictionOptions":
        """Return these options without the fields that a subclass adds."""
        return PredictionOptions.parse(self.model_dump(include=set(PredictionOptions.model_fields)))

    def for_file(self, name: str) -> Self:
        """Return these options with the format that an output file of this name must have."""
        suffix = PurePath(name).suffix.lower()
        fitting = [each for each, own in SUFFIXES.items() if own == suffix and self.format in ("auto", each)]
        if not fitting:
            wanted = ".csv, .tsv or .jsonl" if self.format == "auto" else SUFFIXES[self.format]
            raise SpecError(f'The output "{name}" should have a name that ends in {wanted}.', "format")
        return self.model_copy(update={"format": fitting[0]})

    @classmethod
    def hint_for(cls, unknown: str) -> str:
        return did_you_mean(unknown, cls.model_fields) or " See docs/predictions.md."


class BasePredictionOptions(PredictionOptions, BaseModelSettings):
    """A base model, and the options of its prediction."""
