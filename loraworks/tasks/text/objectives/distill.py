"""Distillation: the KL divergence from a teacher's next-token distribution, on each trained token.

The divergence is between two distributions over the teacher's likeliest tokens and one outcome that stands
for all the others. It is never more than the whole vocabulary's, and equals that if every token is kept.
"""

from collections.abc import Callable, Sequence

import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example
from loraworks.devices.transfers import to_device
from loraworks.engine.task import SumOverExamples, Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective
from loraworks.tasks.text.teacher_logits import TeacherLogits, TopLogits, log_probabilities_of, top_k


class Distill(Objective):
    name, needs = "distill", RequestedOutputs(losses=False, logits=True)

    def __init__(self, spec: Spec, data: PreparedData) -> None:
        self._spec, self._data = spec, data
        self.weight = spec.distill_temperature**2  # which keeps the gradient's size as the temperature rises
        self._teacher: TeacherLogits | None = None

    def count(self, examples: Sequence[Example]) -> int:
        return sum(example.trained_tokens for example in examples)

    def precompute(
        self, numbers: Callable[[], Sequence[int]], sum_over: SumOverExamples, restored: Sums
    ) -> Sums:
        """The logits are in the cache by now. They are too large to be copied into each checkpoint."""
        self._teacher = TeacherLogits(self._spec, self._data, numbers())
        return {}

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        columns = zip(*map(self._targets, examples), strict=True)
        tokens, expected = (to_device(torch.cat(column).numpy(), output.device) for column in columns)

        def divergences(logits: torch.Tensor, chunk: slice) -> torch.Tensor:
            own = log_probabilities_of(tokens[chunk], logits / self._spec.distill_temperature)
            return (expected[chunk].exp() * (expected[chunk] - own)).sum(1)

        return {"loss": output.map_logits(output.predicting_rows(examples), divergences).sum()}

    def _targets(self, example: Example) -> TopLogits:
        count = example.trained_tokens
        if self._teacher and count == self._data.trained[example.number]:
            return self._teacher.read(example.number)
        # A memory probe, or an example that was cut short to be a filler, needs only the right shapes.
        k = top_k(self._spec, self._data)
        return TopLogits(torch.arange(k).expand(count, k), torch.zeros(count, k + 1).log_softmax(1))


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [Distill(spec, data)]
