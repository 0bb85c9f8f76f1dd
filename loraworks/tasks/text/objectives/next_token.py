"""The next-token loss of supervised fine-tuning."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import REJECTED, Example
from loraworks.devices.transfers import to_device
from loraworks.engine.task import Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.formats.stored import Metrics
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective

NEXT_TOKEN = "next_token"


class NextToken(Objective):
    """Cross-entropy on the trained tokens. It leaves out rejected answers, and those labelled false."""

    name, needs = NEXT_TOKEN, RequestedOutputs(losses=True)

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def count(self, examples: Sequence[Example]) -> int:
        return sum(
            side.trained_tokens
            for each in examples
            for side, sign in each.sides()
            if _is_imitated(each, sign)
        )

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        chosen = [_is_imitated(example, sign) for example in examples for _, sign in example.sides()]
        sums = {"loss": output.losses, "right": output.correct}
        if not all(chosen):
            mask = to_device(np.array(chosen), output.device)
            sums = {name: values * mask for name, values in sums.items()}
        return {name: values.sum() for name, values in sums.items()}

    def metrics(self, sums: Mapping[str, torch.Tensor], count: int) -> Metrics:
        return {"accuracy": float(sums["right"]) / count}


def _is_imitated(example: Example, sign: int) -> bool:
    return sign != REJECTED and example.extras.get("label", True)


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [NextToken(float(spec.next_token_weight))] if spec.next_token_weight else []
