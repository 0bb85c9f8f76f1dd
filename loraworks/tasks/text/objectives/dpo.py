"""Direct preference optimisation (DPO)."""

from collections.abc import Sequence

import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective
from loraworks.tasks.text.objectives.pairs import LogProbabilities, Preference, log_probabilities
from loraworks.tasks.text.objectives.reference import WithReference


class Dpo(Preference, WithReference):
    """An answer's reward is how much likelier it is than under the model that training starts from."""

    def __init__(self, model: TextModel, beta: float, pairs: int) -> None:
        super().__init__((pairs,), "pairs")
        self._model, self._beta = model, beta

    def margins(self, answers: LogProbabilities, pairs: Sequence[Example]) -> torch.Tensor:
        return self._beta * (_log_ratios(answers) - self.reference(pairs, answers.totals.device))

    def measure(self, examples: list[Example]) -> torch.Tensor:
        output = self._model.path.run(sequences_of(examples), None, self.needs)
        return _log_ratios(log_probabilities(output, examples))


def _log_ratios(answers: LogProbabilities) -> torch.Tensor:
    chosen, rejected = answers.totals
    return chosen - rejected


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [Dpo(model, spec.dpo_beta, len(data.lengths))]
