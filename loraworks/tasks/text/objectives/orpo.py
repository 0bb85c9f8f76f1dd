"""Odds ratio preference optimisation (ORPO). Its other term is the next-token loss on the chosen side."""

from collections.abc import Sequence

import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective
from loraworks.tasks.text.objectives.pairs import LogProbabilities, Preference

_NEARLY_CERTAIN = -1e-7  # an answer whose log-probability rounds to 0 would have infinite odds


class OddsRatio(Preference):
    """An answer's reward is its log-odds, where its probability is the geometric mean over its tokens."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def margins(self, answers: LogProbabilities, pairs: Sequence[Example]) -> torch.Tensor:
        means = answers.means.clamp(max=_NEARLY_CERTAIN)
        chosen, rejected = means - torch.log(-torch.expm1(means))
        return chosen - rejected


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [OddsRatio(spec.orpo_beta)]
