"""What an import takes and what it returns."""

from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, JsonValue, computed_field

MAX_CONFIG_CHARS = 100_000
MAX_DATASET_INFO_CHARS = 500_000

Trainer = Literal["axolotl", "llamafactory", "trl"]
TrlObjective = Literal["sft", "dpo", "kto", "orpo", "simpo", "distill"]
NoteKind = Literal["translated", "not_needed", "different", "unsupported"]


class ForeignConfig(BaseModel):
    """Another trainer's config, and what has to be known about it besides."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    config: Annotated[str, Field(max_length=MAX_CONFIG_CHARS)]
    """The text of the config, in YAML or JSON."""
    trainer: Trainer | None = None
    """The trainer that it was written for. By default, its settings' names decide."""
    objective: TrlObjective | None = None
    """What a config for TRL trains, since it does not name its trainer. By default, its settings decide."""
    devices: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of GPUs that it ran on, which multiplies its batch size."""
    dataset_info: Annotated[str, Field(max_length=MAX_DATASET_INFO_CHARS)] | None = None
    """The text of LlamaFactory's `dataset_info.json`."""
    dataset_dir: Annotated[str, Field(max_length=1024)] | None = None
    """The folder of the files that `dataset_info` names. It replaces the config's `dataset_dir`."""


class ImportNote(BaseModel):
    """What became of one of the other trainer's settings."""

    kind: NoteKind
    setting: str
    message: str


class ImportedConfig(BaseModel):
    """The translated spec, with at least one note for each setting of the original."""

    trainer: Trainer
    spec: dict[str, JsonValue]
    notes: list[ImportNote]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def yaml(self) -> str:
        """The spec as a YAML file. Its first comments say where it departs from the original."""
        warnings = [note for note in self.notes if note.kind in ("different", "unsupported")]
        comments = [f"# {note.kind}: {note.setting}: {note.message}\n" for note in warnings]
        return "".join(comments) + yaml.safe_dump(self.spec, sort_keys=False, allow_unicode=True, width=110)
