"""Kahneman-Tversky optimisation (KTO), for answers that are each labelled good or bad.

An answer's reward is how much likelier it is than under the model that training starts from. It is compared
with an estimate of the KL divergence between the two models: the mean reward of mismatched answers, each put
after another example's prompt. That mean is over a whole step, so the step's split cannot change it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.sampling.order import seeded_hash
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.pictures import merged
from loraworks.devices.transfers import to_device
from loraworks.engine.task import SumOverExamples, Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.formats.stored import Metrics
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective
from loraworks.tasks.text.objectives.reference import WithReference, by_number

_OWN, _MISMATCHED = 0, 1  # the columns of the reference


class Kto(WithReference):
    name, weight, needs = "kto", 1.0, RequestedOutputs(losses=True)

    def __init__(self, spec: Spec, data: PreparedData, model: TextModel) -> None:
        super().__init__((len(data.lengths), 2), "examples")
        self._spec, self._data, self._model = spec, data, model
        self._partners = _partners(spec, data)
        # An encoder-decoder's limit is for each side, and both are within it already.
        self._longest = int(spec.max_seq_length) if data.vocabulary.architecture == "decoder" else None
        self._mismatched_log_ratios: dict[int, float] = {}  # of the current step or evaluation, by number
        self._kl = 0.0

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def measure(self, examples: list[Example]) -> torch.Tensor:
        return torch.stack([self._log_probabilities(examples), self._of_mismatched(examples)], 1)

    def survey(self, numbers: Sequence[int], sum_over: SumOverExamples) -> None:
        def log_ratios(examples: list[Example]) -> Sums:
            now = self._of_mismatched(examples)
            return by_number(examples, now - self.reference(examples, now.device)[:, _MISMATCHED])

        found = sum_over(sorted(set(numbers)), log_ratios)  # a weighted mix may repeat an example in a step
        self._mismatched_log_ratios = {int(number): float(value) for number, value in found.items()}
        self._kl = max(0.0, sum(self._mismatched_log_ratios[number] for number in numbers) / len(numbers))

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        spec, device = self._spec, output.device
        # A memory probe's example has lost its label.
        good = to_device(np.array([example.extras.get("label", True) for example in examples]), device)
        rewards = spec.kto_beta * (-output.losses - self.reference(examples, device)[:, _OWN])
        gains = torch.where(good, 1, -1) * (rewards - spec.kto_beta * self._kl)
        weights = torch.where(good, float(spec.desirable_weight), float(spec.undesirable_weight))
        tokens = to_device(np.array([max(1, example.trained_tokens) for example in examples]), device)
        return {
            "loss": (weights * torch.sigmoid(-gains)).sum(),
            "kl": torch.tensor(sum(self._mismatched_log_ratios.get(each.number, 0.0) for each in examples)),
            "good": good.sum(),
            "good_loss": (output.losses.detach() / tokens * good).sum(),
            "good_reward": (rewards * good).sum(),
            "bad_reward": (rewards * ~good).sum(),
        }

    def metrics(self, sums: Mapping[str, torch.Tensor], count: int) -> Metrics:
        counts = {"good": int(sums["good"]), "bad": count - int(sums["good"])}
        rewards = {f"{kind}_reward": float(sums[f"{kind}_reward"]) / n for kind, n in counts.items() if n}
        margin = {"margin": rewards["good_reward"] - rewards["bad_reward"]} if len(rewards) == 2 else {}
        good_loss = {"good_loss": float(sums["good_loss"]) / counts["good"]} if counts["good"] else {}
        return {"kl": max(0.0, float(sums["kl"]) / count), **rewards, **margin, **good_loss}

    def _log_probabilities(self, sequences: list[Example]) -> torch.Tensor:
        return -self._model.path.run(sequences, None, self.needs).losses

    def _of_mismatched(self, examples: list[Example]) -> torch.Tensor:
        return self._log_probabilities(list(map(self._with_another_answer, examples)))

    def _with_another_answer(self, example: Example) -> Example:
        other = self._data.example(self._partners[example.number])
        prompt, answer = slice(example.answer_start), slice(other.answer_start, None)
        ids = np.concatenate([example.ids[prompt], other.ids[answer]])
        labels = np.concatenate([example.labels[prompt], other.labels[answer]])
        return Example(
            example.number,
            ids[: self._longest],
            labels[: self._longest],
            pictures=merged([example.pictures, other.pictures]),
        )


def _partners(spec: Spec, data: PreparedData) -> np.ndarray:
    """Return the example whose answer each one's prompt is mismatched with.

    It stays the same for the whole run, so that its reference is computed once. Neighbours in a file often
    answer the same prompt, so it is the one before in a shuffled order.
    """
    partners = np.arange(len(data.lengths))
    for numbers in (data.train, data.held_out):
        order = numbers[np.argsort(seeded_hash(numbers, spec.seed))] if spec.shuffle else numbers
        partners[order] = np.roll(order, 1)
    return partners


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [Kto(spec, data, model)]
