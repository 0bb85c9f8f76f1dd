"""`loraworks.json`, which records what an exported model needs beyond what PEFT and transformers store."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from loraworks.data.prepare import PreparedData
from loraworks.data.records.labels import HeadOutputs
from loraworks.data.records.tool_context import ToolContext
from loraworks.errors import ModelError, first_line
from loraworks.formats import outputs
from loraworks.formats.provenance import BaseModelVersion
from loraworks.hub.fingerprint import refuse_changed_base
from loraworks.spec import Head, Spec, Tag
from loraworks.spec.prediction import TrainedInputs

FORMAT = 1


class StoredHead(BaseModel):
    settings: Head
    labels: list[str]  # of its outputs, in order
    width: int
    commonest: str | None


class ExportDescription(BaseModel):
    format_version: int = FORMAT
    base_model: str
    base_version: BaseModelVersion | None = None  # the first release did not record it
    method: Literal["lora", "full"]
    quantization: Literal["none", "8bit", "4bit"]
    mixed_precision: Literal["bf16", "fp16", "no"]
    vocabulary_size: int  # rows of the embedding
    new_tokens: dict[int, list[int]]  # each one's id, and the ids that the base's tokenizer splits it into
    chat: bool
    system_prompt: str | None
    tool_context: ToolContext | None = None
    max_seq_length: int
    reads_pictures: bool = False  # whether it was trained on any
    max_image_pixels: int | None = None
    train_vision: Literal["projector"] | bool = False
    adapter: dict[str, Any]  # the settings that shape it
    heads: list[StoredHead]
    inputs: TrainedInputs = TrainedInputs()  # the first release did not record them
    folder: Path = Field(Path(), exclude=True)

    @classmethod
    def of(cls, spec: Spec, data: PreparedData, base_version: BaseModelVersion | None) -> Self:
        """Describe a run's result, from its resolved spec."""
        named = {"base_model", "method", "quantization", "mixed_precision", "system_prompt", "max_seq_length"}
        named |= {"max_image_pixels", "train_vision"}
        return cls(
            **{name: getattr(spec, name) for name in named},
            base_version=base_version,
            vocabulary_size=data.vocabulary.size,
            new_tokens=data.vocabulary.spellings,
            chat=bool(data.template),
            reads_pictures=data.has_pictures,
            inputs=_trained_inputs(spec, data),
            tool_context=data.tool_context,
            adapter={name: getattr(spec, name) for name in Spec.fields_with(Tag.ADAPTER_SHAPE)},
            heads=[
                StoredHead(settings=e.head, labels=e.labels, width=e.width, commonest=e.commonest)
                for e in data.heads
            ],
        )

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Read the description in a run's output folder or in an exported folder, if there is one."""
        inner = (folder / outputs.ADAPTER, folder / outputs.MODEL, folder)
        if not (file := next(filter(Path.is_file, (each / outputs.DESCRIPTION for each in inner)), None)):
            return None
        try:
            found = cls.model_validate_json(file.read_bytes())
        except (OSError, ValidationError) as error:
            problem = f"is damaged, or was written by a newer loraworks: {first_line(error)}"
            raise ModelError(f"{file} {problem}.") from None
        if found.format_version > FORMAT:
            raise ModelError(f"{file} was written by a newer loraworks. Upgrade to use it.")
        return found.model_copy(update={"folder": file.parent})

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (found := cls.find(Path(folder).expanduser())):
            raise ModelError(
                f"{folder} has no {outputs.DESCRIPTION}. Name the output folder of a finished run on a "
                "language model."
            )
        return found

    def write(self, folder: Path) -> None:
        (folder / outputs.DESCRIPTION).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @property
    def outputs(self) -> list[HeadOutputs]:
        return [HeadOutputs(head.settings, head.labels, head.width, head.commonest) for head in self.heads]

    @property
    def base_revision(self) -> str | None:
        return self.base_version.revision if self.base_version else None

    @property
    def unchecked_base(self) -> str:
        return f"{self.base_model}@{self.base_revision}" if self.base_revision else self.base_model

    def checked_base(self) -> str:
        """Return the reference to load the base by, or raise if its weights are not those trained on."""
        if self.base_version:
            refuse_changed_base(self.base_version, self.unchecked_base)
        return self.unchecked_base

    def applied_to(self, spec: Spec) -> Spec:
        """Return the spec with this model's base. The exported tokenizer has the template and new tokens."""
        changes = {name: getattr(self, name) for name in ("base_model", "method", "quantization")}
        changes["base_model_revision"] = self.base_revision
        changes["max_image_pixels"] = spec.max_image_pixels or self.max_image_pixels
        return spec.model_copy(update=changes | {"chat_template": None, "new_tokens": []})


def _trained_inputs(spec: Spec, data: PreparedData) -> TrainedInputs:
    """Of a mix of datasets, the first gives the columns."""
    shapes = {described.split()[0] for part in data.parts for described in part.tokens.summary["shapes"]}
    if spec.scores_choices():
        shapes.discard("choices")  # they were not listed in the prompts
    columns = spec.training_datasets()[0].columns or spec.columns
    return TrainedInputs(
        shapes=sorted(shapes), columns=columns, ignore_columns=spec.ignore_columns, roles=spec.roles
    )
