"""Which examples make each step. A function of the spec and the step alone, so it needs no saving."""

import math
from functools import lru_cache

import numpy as np

from loraworks.errors import SpecError
from loraworks.spec import Spec

_CURRICULUM_EXAMPLES = 10**8


def seeded_hash(values: np.ndarray, *seeds: int) -> np.ndarray:
    """Hash each value with SplitMix64, which is one-to-one.

    NumPy's generators may change between its versions. This cannot, so an old checkpoint finds its place in
    the data.
    """
    mixed = values.astype(np.uint64)
    for seed in seeds:
        mixed += np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed ^= mixed >> np.uint64(shift)
            mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
    return mixed


def resolve_batch_size(spec: Spec, examples: int) -> int:
    """Return the batch size. For `auto`, a small dataset gets small batches, to have more steps."""
    if spec.batch_size != "auto":
        return spec.batch_size
    return 2 if examples < 16 else 4 if examples < 64 else 8 if examples < 20_000 else 32


def divide_epoch(spec: Spec, epoch_size: int, batch_size: int) -> tuple[int, int]:
    """Return the number of examples in a step, and the number of steps in an epoch."""
    per_step = min(batch_size * spec.gradient_accumulation_steps, epoch_size)
    return per_step, math.ceil(epoch_size / per_step)


class ExampleOrder:
    """`parts` holds each training dataset's example numbers; `difficulty` is indexed by them."""

    def __init__(self, spec: Spec, parts: list[np.ndarray], difficulty: np.ndarray | None = None) -> None:
        self._spec, self._parts = spec, parts
        self.shares = _shares(spec, parts)
        self.epoch_size = sum(self.shares)
        self.batch_size = resolve_batch_size(spec, self.epoch_size)
        self.per_step, self.steps_per_epoch = divide_epoch(spec, self.epoch_size, self.batch_size)
        self.total_steps = spec.max_steps or spec.steps_in_epochs(self.steps_per_epoch)
        self._epoch = lru_cache(1)(self._make_epoch)
        self._staged = None if difficulty is None else self._in_stages(difficulty)

    def examples(self, step: int) -> np.ndarray:
        """Steps count from 1. An epoch's last step takes what is left."""
        start, end = self._seen(step - 1), self._seen(step)
        if self._staged is not None:
            return self._staged[start:end]
        epoch, offset = divmod(start, self.epoch_size)
        return self._epoch(epoch)[offset : offset + end - start]

    def all_examples(self) -> np.ndarray:
        """Return the number of each example that the run will see, without repeats."""
        total, most = self._seen(self.total_steps), sum(map(len, self._parts))
        seen = np.empty(0, np.int64)
        for epoch, first in enumerate(range(0, total, self.epoch_size)):
            seen = np.union1d(seen, self._make_epoch(epoch)[: total - first])
            if len(seen) == most:
                break
        return seen

    def _seen(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.epoch_size + rest * self.per_step

    def _make_epoch(self, epoch: int) -> np.ndarray:
        drawn = np.concatenate([self._draw(part, epoch) for part in range(len(self._parts))])
        if self._spec.shuffle:
            return drawn[np.argsort(seeded_hash(np.arange(len(drawn)), self._spec.seed, epoch))]
        if self._spec.training_datasets()[0].weight is None:
            return drawn
        interleaved = np.concatenate([(np.arange(share) + 0.5) / max(1, share) for share in self.shares])
        return drawn[np.argsort(interleaved, kind="stable")]

    def _draw(self, part: int, epoch: int) -> np.ndarray:
        """Return a dataset's examples for an epoch. All of them are used before any is repeated."""
        numbers, share = self._parts[part], self.shares[part]
        if share == len(numbers):
            return numbers
        if self._spec.shuffle:
            numbers = numbers[np.argsort(seeded_hash(numbers, self._spec.seed))]
        return numbers[(epoch * share + np.arange(share)) % len(numbers)]

    def _in_stages(self, difficulty: np.ndarray) -> np.ndarray:
        """Return the run's examples in curriculum order: sorted by band of difficulty, but not within one."""
        assert self._spec.curriculum
        total = self._seen(self.total_steps)
        if total > _CURRICULUM_EXAMPLES:
            raise SpecError(
                f"A curriculum covers at most {_CURRICULUM_EXAMPLES:,} examples. Shorten the run.",
                "curriculum",
            )
        epochs = math.ceil(total / self.epoch_size)
        seen = np.concatenate([self._make_epoch(epoch) for epoch in range(epochs)])[:total]
        levels = difficulty[seen]
        easier = np.searchsorted(np.sort(levels), levels)
        return seen[np.argsort(easier * self._spec.curriculum.stages // total, kind="stable")]


def _shares(spec: Spec, parts: list[np.ndarray]) -> list[int]:
    """Return how many of an epoch's examples each dataset gives."""
    sizes = [len(part) for part in parts]
    weights = [dataset.weight or 0 for dataset in spec.training_datasets()]
    if not any(weights):
        return sizes
    return [
        max(1, round(sum(sizes) * w / sum(weights))) if n else 0 for w, n in zip(weights, sizes, strict=True)
    ]
