"""What the route that predicts on a few inputs takes and answers with."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictStr, field_validator

from loraworks.errors import encodable
from loraworks.spec.fields import SettingsGroup, expect
from loraworks.spec.prediction import TopLabels

_Input = Annotated[
    StrictStr | dict[str, StrictStr] | list[dict[str, JsonValue]],
    expect("a text, a sentence pair or a list of messages"),
]


class PredictBody(SettingsGroup):
    inputs: Annotated[list[_Input], Field(min_length=1, max_length=64)]
    """Each is a text, a sentence pair as `{"text": ..., "text_pair": ...}`, or a list of messages,
    whose user turns may have `image_url` parts."""
    top_labels: TopLabels = 100
    """How many of each head's likeliest labels get their probability listed."""

    @field_validator("inputs")
    @classmethod
    def _check_text(cls, inputs: list[Any]) -> list[Any]:
        if (text := json.dumps(inputs, ensure_ascii=False)) != encodable(text):
            raise ValueError("should be valid Unicode, but has half of a surrogate pair")
        return inputs

    def picture_urls(self) -> Iterator[str]:
        turns = (turn for each in self.inputs if isinstance(each, list) for turn in each)
        for turn in turns:
            content = turn.get("content")
            for part in content if turn.get("role") == "user" and isinstance(content, list) else ():
                match part:
                    case {"type": "image_url", "image_url": {"url": str(url)}}:
                        yield url

    @classmethod
    def hint_for(cls, unknown: str) -> str:
        return " The fields are inputs and top_labels."


class LabelPrediction(BaseModel):
    label: str | list[str]
    probability: float | list[float]
    probabilities: dict[str, float]


class ValuePrediction(BaseModel):
    value: float | list[float]


class Predictions(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    data: list[dict[str, LabelPrediction | ValuePrediction | list[LabelPrediction | ValuePrediction]]]
    """For each input, the prediction of each head by its name. A token-level head has one for each word."""
    truncated: list[int]
    """The indexes of the inputs that exceed the project's `max_seq_length`, and were read only in part."""
