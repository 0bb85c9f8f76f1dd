"""Direct preference optimisation (DPO)."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.devices.transfers import to_device
from loraworks.engine.task import SumOverExamples, Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.formats.stored import Metrics
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective

log = logging.getLogger(__name__)


class Dpo(Objective):
    """The DPO loss, against the model that training starts from.

    That reference is run once before the first step, so no second model is kept in memory.
    """

    name, weight, needs = "preference", 1.0, RequestedOutputs(losses=True)

    def __init__(self, model: TextModel, beta: float, pairs: int) -> None:
        self._model, self._beta = model, beta
        self._reference = torch.full((pairs,), torch.nan)  # each pair's log-ratio, by its number
        self._reference_seconds = 0.0

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        # The tuner's probes run before there is any reference.
        reference = self._reference[[example.number for example in examples]].nan_to_num().numpy()
        margins = self._beta * (log_ratios(output, examples) - to_device(reference, output.device))
        loss = -torch.nn.functional.logsigmoid(margins).sum()
        return {"loss": loss, "margin": margins.sum(), "right": (margins > 0).sum()}

    def metrics(self, sums: Mapping[str, torch.Tensor], count: int) -> Metrics:
        return {"margin": float(sums["margin"]) / count, "accuracy": float(sums["right"]) / count}

    def precompute(
        self, numbers: Callable[[], Sequence[int]], sum_over: SumOverExamples, restored: Sums
    ) -> Sums:
        self._reference = restored.get("reference", self._reference).clone()
        self._reference_seconds = float(restored.get("seconds", 0))
        unknown = self._reference.isnan().tolist()
        if missing := [number for number in numbers() if unknown[number]]:
            log.info("Computing the reference log-probabilities of %d pairs.", len(missing))
            started = time.monotonic()
            for number, ratio in sum_over(missing, self._log_ratios_by_number).items():
                self._reference[int(number)] = ratio
            self._reference_seconds += time.monotonic() - started
        return {"reference": self._reference, "seconds": torch.tensor(self._reference_seconds)}

    def _log_ratios_by_number(self, pairs: list[Example]) -> Sums:
        output = self._model.path.run(sequences_of(pairs), None, self.needs)
        return dict(zip((str(pair.number) for pair in pairs), log_ratios(output, pairs), strict=True))

    def report_fields(self) -> dict[str, float]:
        return {"reference_seconds": self._reference_seconds}


def log_ratios(output: ForwardOutput, pairs: Sequence[Example]) -> torch.Tensor:
    """Return log p(chosen) - log p(rejected) for each pair."""
    sides = [(index, sign) for index, pair in enumerate(pairs) for _, sign in pair.sides()]
    owners, signs = to_device(np.array(sides), output.device).T
    return output.losses.new_zeros(len(pairs)).index_add(0, owners, -output.losses * signs)


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [Dpo(model, spec.dpo_beta, len(data.lengths))]
