"""The interface of a task before its weights are loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from loraworks.data.sampling.order import ExampleOrder
from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.task import Task
from loraworks.formats.plan import AutoSetting
from loraworks.formats.provenance import Origin
from loraworks.memory.activations import Activations
from loraworks.memory.parameters import ParameterCounts
from loraworks.models.kept_base import KeptBase
from loraworks.spec import ResolvedSpec, Spec


class TaskBuilder(ABC):
    """Checks the settings and prepares the data without loading any weights, so that mistakes show early.

    Its `load()` returns the `Task` that the loop trains.
    """

    spec: Spec  # with the values that the data and the model decide
    auto_settings: list[AutoSetting]  # those of the values that make up the schedule
    origin = Origin(base_model=None, hub_datasets=[])
    notes: list[str]
    data_report: dict[str, Any]
    data_files: Mapping[str, bytes] = {}  # by name, to be written beside the data report
    fingerprint: str  # a hash of the prepared data, which a resumed run compares with its checkpoint's
    order: ExampleOrder  # which examples each step takes
    training_examples: int
    held_out: list[int]  # the numbers of the held-out examples
    held_out_weight = 1.0  # with sampling, a held-out prompt's answers as a share of a training prompt's
    mean_length: float  # of a training example, in tokens
    parameter_counts: ParameterCounts
    kept_base: KeptBase | None = None  # in a sweep, where `load` may find the weights, and leave them
    only_plans = False  # if so, no step will follow, and `fill_cache` may leave out what only steps need

    @abstractmethod
    def longest_activations(
        self, spec: Spec, dtype: torch.dtype, tiled: bool = False
    ) -> tuple[Activations, int]:
        """Return the activations of the longest example by itself, and its length."""

    def running_graders(self, ranks: Ranks, check_stop: Callable[[], None]) -> AbstractContextManager[None]:
        """Return the context in which any grading models are loaded, each in a process of its own."""
        return nullcontext()

    def fill_cache(  # noqa: B027
        self, spec: ResolvedSpec, meter: MemoryMeter, ranks: Ranks, check_stop: Callable[[], None]
    ) -> None:
        """Store the outputs of frozen models on disk, so that `load` need not keep those models in memory."""

    @abstractmethod
    def load(
        self, spec: ResolvedSpec, dtype: torch.dtype, meter: MemoryMeter, sharded_over: Ranks | None
    ) -> Task:
        """Load the weights onto the meter's device, and add the adapter."""
