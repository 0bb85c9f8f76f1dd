"""Direct preference optimisation (DPO)."""

from collections.abc import Sequence

import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.fast.forward import ForwardOutput
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective
from loraworks.tasks.text.objectives.pairs import Preference, log_probabilities
from loraworks.tasks.text.objectives.reference import WithReference


class Dpo(Preference, WithReference):
    """An answer's reward is how much likelier it is than under the model that training starts from."""

    def __init__(self, model: TextModel, beta: float, pairs: int) -> None:
        super().__init__((pairs,), "pairs")
        self._model, self._beta = model, beta

    def margins(self, output: ForwardOutput, pairs: Sequence[Example]) -> torch.Tensor:
        return self._beta * (_log_ratios(output, pairs) - self.reference(pairs, output.device))

    def measure(self, examples: list[Example]) -> torch.Tensor:
        return _log_ratios(self._model.path.run(sequences_of(examples), None, self.needs), examples)


def _log_ratios(output: ForwardOutput, pairs: Sequence[Example]) -> torch.Tensor:
    chosen, rejected = log_probabilities(output, pairs, per_token=False)
    return chosen - rejected


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [Dpo(model, spec.dpo_beta, len(data.lengths))]
