"""Simple preference optimisation (SimPO), which needs no reference model."""

from collections.abc import Sequence

import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective
from loraworks.tasks.text.objectives.pairs import LogProbabilities, Preference


class Simpo(Preference):
    """An answer's reward is the mean log-probability of its tokens."""

    def __init__(self, beta: float, gamma: float) -> None:
        self._beta, self.target_margin = beta, gamma

    def margins(self, answers: LogProbabilities, pairs: Sequence[Example]) -> torch.Tensor:
        chosen, rejected = answers.means
        return self._beta * (chosen - rejected)


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [Simpo(spec.simpo_beta, spec.simpo_gamma)]
