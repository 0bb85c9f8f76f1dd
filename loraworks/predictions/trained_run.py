"""What a prediction needs to know of a run before its model is loaded. This module imports no torch."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from loraworks.errors import SpecError
from loraworks.spec import Head
from loraworks.spec.prediction import PredictionOptions, TrainedInputs


class _StoredHead(BaseModel):
    settings: Head


class TrainedRun(BaseModel):
    """The fields of `loraworks.json` that say what the model reads and what it gives."""

    chat: bool
    system_prompt: str | None
    heads: list[_StoredHead]
    inputs: TrainedInputs = TrainedInputs()
    reads_pictures: bool = False

    @classmethod
    def read(cls, description: Path) -> Self:
        return cls.model_validate_json(description.read_bytes())

    @property
    def head_settings(self) -> list[Head]:
        return [head.settings for head in self.heads]

    def generates(self, options: PredictionOptions) -> bool:
        return options.generate or not self.heads

    def check(self, options: PredictionOptions) -> None:
        """Refuse the options that would have no effect on this run."""
        if options.top_labels and not any(head.has_labels for head in self.head_settings):
            raise SpecError("top_labels needs a head that gives labels. Leave it out.", "top_labels")
        if self.generates(options):
            return
        advice = "applies to generated text, and this run has heads. Set generate=true, or leave it out."
        if options.differs("max_new_tokens"):
            raise SpecError(f"max_new_tokens {advice}", "max_new_tokens")
        if options.format == "chat":
            raise SpecError(f"format=chat {advice}", "format")
