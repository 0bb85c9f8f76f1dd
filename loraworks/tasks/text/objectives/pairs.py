"""What the objectives for preference pairs share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from loraworks.data.tokens.examples import CHOSEN, REJECTED, Example
from loraworks.devices.transfers import to_device
from loraworks.engine.task import Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.formats.stored import Metrics
from loraworks.tasks.text.objectives.base import Objective


class LogProbabilities(NamedTuple):
    """Of the chosen answers and of the rejected ones, [2, pairs]. A memory probe's missing side has 0."""

    totals: torch.Tensor
    means: torch.Tensor  # over each answer's tokens


class Preference(Objective):
    """The logistic loss of a margin by which the model prefers each pair's chosen answer."""

    name, weight, needs = "preference", 1.0, RequestedOutputs(losses=True)
    target_margin = 0.0

    @abstractmethod
    def margins(self, answers: LogProbabilities, pairs: Sequence[Example]) -> torch.Tensor:
        """Return the chosen answer's reward minus the rejected one's, [pairs]."""

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        answers = log_probabilities(output, examples)
        margins = self.margins(answers, examples)
        loss = -torch.nn.functional.logsigmoid(margins - self.target_margin).sum()
        chosen = -answers.means[0].detach().sum()
        return {"loss": loss, "margin": margins.sum(), "right": (margins > 0).sum(), "chosen_loss": chosen}

    def metrics(self, sums: Mapping[str, torch.Tensor], count: int) -> Metrics:
        names = {"margin": "margin", "accuracy": "right", "chosen_loss": "chosen_loss"}
        return {name: float(sums[summed]) / count for name, summed in names.items()}


def log_probabilities(output: ForwardOutput, pairs: Sequence[Example]) -> LogProbabilities:
    sides = [(index, sign, side) for index, pair in enumerate(pairs) for side, sign in pair.sides()]
    rows = {CHOSEN: 0, REJECTED: 1}  # the third row takes any other side
    places = np.array([rows.get(sign, 2) * len(pairs) + index for index, sign, _ in sides])
    totals = output.losses.new_zeros(3 * len(pairs))
    totals = totals.index_add(0, to_device(places, output.device), -output.losses)
    tokens = np.bincount(places, [side.trained_tokens for _, _, side in sides], 3 * len(pairs))
    means = totals / to_device(tokens.clip(1).astype(np.float32), output.device)
    return LogProbabilities(totals.view(3, -1)[:2], means.view(3, -1)[:2])
