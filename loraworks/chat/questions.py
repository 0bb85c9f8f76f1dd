"""What a chat process is asked. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from loraworks.data.records import Message

# `base` has the template and the system prompt from training, and `stock` has the model's own.
Side = Literal["tuned", "base", "stock"]


@dataclass(frozen=True)
class Source:
    base_model: str
    export: str  # a run's adapter/ or model/
    side: Side
    checkpoint: str | None = None  # a file of weights that replace the exported ones


class Question(BaseModel):
    source: Source
    messages: list[Message]
    max_tokens: int | None
    temperature: float
    top_p: float
    frequency_penalty: float
    presence_penalty: float
    seed: int | None
    stop: list[str]
