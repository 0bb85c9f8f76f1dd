"""Group relative policy optimisation (GRPO), with the `dapo` loss: a mean over all of a step's answer tokens.

Each answer is learnt from once, by the weights that sampled it. So the probability ratio of PPO is 1, and is
never clipped, and only its gradient matters.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example
from loraworks.devices.transfers import to_device
from loraworks.engine.task import Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective

_STD_EPSILON = 1e-4


def advantages(rewards: Sequence[float]) -> list[float]:
    """Return how many standard deviations each of a group's rewards is above their mean."""
    values = np.array(rewards, np.float64)
    if not have_signal(rewards):  # their mean may be rounded, and must not be divided by the epsilon
        return [0.0] * len(values)
    largest = max(1.0, np.abs(values).max())  # the squares of huge rewards would overflow
    values /= largest
    return ((values - values.mean()) / (values.std(ddof=1) + _STD_EPSILON / largest)).tolist()


def have_signal(rewards: Sequence[float]) -> bool:
    return min(rewards) < max(rewards)


def _advantage(example: Example) -> float:
    return example.extras.get("advantage", 1.0)  # the tuner's probes have none


class _OnAnswerTokens(Objective):
    def __init__(self, temperature: float) -> None:
        self.needs = RequestedOutputs(losses=True, temperature=temperature)

    def count(self, examples: Sequence[Example]) -> int:
        return sum(example.trained_tokens for example in examples)


class PolicyGradient(_OnAnswerTokens):
    """Makes each answer more or less likely, by its advantage."""

    name, weight = "policy", 1.0

    def learns_from(self, example: Example) -> bool:
        return _advantage(example) != 0

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        values = np.array([(_advantage(each), each.trained_tokens) for each in examples], np.float32)
        advantage, tokens = to_device(values, output.device).T
        ratios = tokens + (output.losses.detach() - output.losses)  # [sequences], summed over their tokens
        return {"loss": -(advantage * ratios).sum()}


class ReferenceKl(_OnAnswerTokens):
    """The KL divergence from the model that training starts from, estimated on the sampled tokens.

    That reference is this model with a copy of the first values of what is trained, so no second model is
    kept in memory.
    """

    name, changes_weights = "kl", True

    def __init__(self, model: TextModel, weight: float, temperature: float) -> None:
        super().__init__(temperature)
        self.weight, self._model = weight, model
        self._initial = {p: p.detach().clone() for p in model.model.parameters() if p.requires_grad}
        self._reference = torch.empty(0)  # the `token_losses` of the current micro-batch

    @contextmanager
    def _initial_weights(self) -> Iterator[None]:
        current = {parameter: parameter.data for parameter in self._initial}
        try:
            for parameter, initial in self._initial.items():
                parameter.data = initial
            yield
        finally:
            for parameter, data in current.items():
                parameter.data = data

    def before_forward(self, sequences: Sequence[Example], needs: RequestedOutputs) -> None:
        with torch.no_grad(), self._initial_weights():
            self._reference = self._model.path.run(sequences, None, needs).token_losses

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        losses = output.token_losses
        log_ratios = losses - self._reference  # of the reference to the model
        # The second factor is 1. Its gradient accounts for the tokens having been sampled from the model.
        return {"loss": ((log_ratios.exp() - log_ratios - 1) * (losses.detach() - losses).exp()).sum()}


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    kl = [ReferenceKl(model, spec.kl_weight, spec.temperature)] if spec.kl_weight else []
    return [PolicyGradient(spec.temperature), *kl]
