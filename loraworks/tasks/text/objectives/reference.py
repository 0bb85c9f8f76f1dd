"""What the model gave each example before training, so that no second model is kept in memory."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch

from loraworks.data.tokens.examples import Example
from loraworks.devices.transfers import to_device
from loraworks.engine.task import SumOverExamples, Sums
from loraworks.tasks.text.objectives.base import Objective

log = logging.getLogger(__name__)


class WithReference(Objective):
    """An objective that compares the model with the one that training starts from.

    `measure` is run on each example once, before the first step, and checkpoints store its values.
    """

    def __init__(self, shape: tuple[int, ...], plural: str) -> None:
        """`shape` is the number of examples, and then the shape of one example's value."""
        self._reference, self._plural, self._seconds = torch.full(shape, torch.nan), plural, 0.0

    @abstractmethod
    def measure(self, examples: list[Example]) -> torch.Tensor:
        """Run these examples through the model with no dropout, and return a value for each."""

    def reference(self, examples: Sequence[Example], device: torch.device) -> torch.Tensor:
        # The tuner's probes run before there is any reference.
        values = self._reference[[example.number for example in examples]].nan_to_num()
        return to_device(values.numpy(), device)

    def precompute(
        self, numbers: Callable[[], Sequence[int]], sum_over: SumOverExamples, restored: Sums
    ) -> Sums:
        self._reference = restored.get("reference", self._reference).clone()
        self._seconds = float(restored.get("seconds", 0))
        unknown = self._reference.isnan().reshape(len(self._reference), -1).any(1).tolist()
        if missing := [number for number in numbers() if unknown[number]]:
            log.info("Computing the reference log-probabilities of %d %s.", len(missing), self._plural)
            started = time.monotonic()
            for number, value in sum_over(missing, lambda some: by_number(some, self.measure(some))).items():
                self._reference[int(number)] = value
            self._seconds += time.monotonic() - started
        return {"reference": self._reference, "seconds": torch.tensor(self._seconds)}

    def report_fields(self) -> dict[str, float]:
        return {"reference_seconds": self._seconds}


def by_number(examples: Sequence[Example], values: torch.Tensor) -> Sums:
    """Name each example's value after its number, so that `sum_over` keeps them apart."""
    return dict(zip((str(example.number) for example in examples), values, strict=True))
