"""Steps whose examples the model writes itself, as in reinforcement learning.

Such a task's numbered examples are prompts. A group is one prompt with the answers that were sampled for it,
and the engine never looks inside one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.formats.graded_answers import GradedGroup
from loraworks.formats.stored import Metrics


@dataclass(frozen=True)
class CacheSizes:
    """The bytes that sampling takes beside the model, which are mostly its key-value cache."""

    least: int  # for one answer at a time
    wanted: int  # for as many at once as are of any use


class Sampling(ABC):
    """The answers to some prompts, while they are generated."""

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @abstractmethod
    def advance(self) -> None:
        """Run one forward pass. It may run out of memory, and the sampling is then of no further use."""

    @abstractmethod
    def groups(self) -> list[Any]:
        """Return each prompt's group, in the order of the prompts."""


class Sampler(ABC):
    """Turns prompts into training examples, by sampling answers to them and grading those."""

    answers_per_prompt: int  # in a step

    @abstractmethod
    def cache_sizes(self, prompts: int) -> CacheSizes:
        """Return what sampling for this many of the longest prompts takes."""

    @abstractmethod
    def sampling(
        self, numbers: Sequence[int], step: int | None, cache_bytes: int
    ) -> AbstractContextManager[Sampling]:
        """Start to answer the numbered prompts. `step` seeds the answers, and is None during evaluation."""

    @abstractmethod
    def probe(self, prompts: int, cache_bytes: int, meter: MemoryMeter) -> float:
        """Take the memory of sampling for this many of the longest prompts, and return its likely seconds."""

    @abstractmethod
    def graded(self, groups: list[Any], poll: Callable[[], None]) -> list[Any]:
        """Return the groups with their rewards. A slow grader calls `poll`, which may raise to stop it."""

    @abstractmethod
    def examples(self, groups: list[Any]) -> list[Any]:
        """Return an example for each answer of these graded groups."""

    @abstractmethod
    def metrics(self, groups: list[Any], held_out: bool) -> Metrics:
        """Return the `reward` of these graded groups, and what is logged beside it.

        A step's metrics have `no_signal_share`, which is the share of groups whose rewards are all equal.
        """

    @abstractmethod
    def to_read(self, groups: list[Any], step: int) -> GradedGroup:
        """Return a few of a step's graded answers, to be kept for the user."""


def sample_groups(
    sampler: Sampler,
    numbers: Sequence[int],
    step: int | None,
    cache_bytes: int,
    meter: MemoryMeter,
    ranks: Ranks,
    check_stop: Callable[[], None],
) -> list[Any]:
    """Sample this rank's share of the prompts, and return the groups of all ranks."""
    with sampler.sampling(numbers[ranks.info.rank :: ranks.size], step, cache_bytes) as sampling:
        # Ranks meet in `check_stop`, so one that has finished goes on calling it.
        while ranks.all_reduce_max(sampling.is_busy):
            check_stop()
            if sampling.is_busy:
                meter.within_limit(sampling.advance)
                meter.sample()
        by_rank = ranks.all_gather(sampling.groups())
    return [by_rank[place % ranks.size][place // ranks.size] for place in range(len(numbers))]
