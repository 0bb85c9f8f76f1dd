"""The interface of one term of a language model's loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch

from loraworks.data.tokens.examples import Example
from loraworks.engine.task import SumOverExamples, Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.formats.stored import Metrics


class Objective(ABC):
    """One term of the loss. All objectives read the output of the same forward pass.

    That pass has one sequence for each example, or one for each side of a preference pair.
    """

    name: str
    weight: float
    needs: RequestedOutputs
    changes_weights = False  # for a while, in `before_forward`

    @abstractmethod
    def count(self, examples: Sequence[Example]) -> int:
        """Return what the term's sum over these examples is to be divided by."""

    @abstractmethod
    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        """Return the term's sum as `loss`, and any other sums that `metrics` needs."""

    def learns_from(self, example: Example) -> bool:
        """Do this objective's part of `Loss.learns_from`."""
        return True

    def before_forward(self, sequences: Sequence[Example], needs: RequestedOutputs) -> None:  # noqa: B027
        """Run whatever must come before a micro-batch's forward pass, which has these arguments."""

    def metrics(self, sums: Mapping[str, torch.Tensor], count: int) -> Metrics:
        """Return what is logged beside the term's loss."""
        return {}

    def precompute(
        self, numbers: Callable[[], Sequence[int]], sum_over: SumOverExamples, restored: Sums
    ) -> Sums:
        """Do this objective's part of `Loss.precompute`."""
        return {}

    def survey(self, numbers: Sequence[int], sum_over: SumOverExamples) -> None:  # noqa: B027
        """Do this objective's part of `Loss.survey`."""

    def report_fields(self) -> dict[str, float]:
        """Return what the objective adds to the run's report. Each key must be a field of `TaskResult`."""
        return {}
