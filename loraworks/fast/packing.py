"""Packing: examples laid end to end in one row, with each prefix that several share computed once.

In a decoder, a token's activations depend only on the tokens before it, so examples that start alike can
use the same rows. Their gradients add up in those rows, which keeps the result exact.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.pictures import runs
from loraworks.devices.transfers import to_device

T = TypeVar("T")

MIN_SHARED_TOKENS = 4  # sharing fewer does not repay the cost of gathering the keys


@dataclass(frozen=True)
class Segment:
    """The rows that one example adds to a packed batch, from `start` up to `end`."""

    number: int  # the example's
    start: int
    end: int
    shared: int  # how many of its first tokens use the rows of earlier examples
    host_rows: np.ndarray  # the row of each of its tokens, the shared ones included
    device: torch.device

    @cached_property
    def rows(self) -> torch.Tensor | slice:
        """`host_rows`, as an index on the device."""
        return to_device(self.host_rows, self.device) if self.shared else slice(self.start, self.end)


@dataclass(frozen=True)
class VarlenBounds:
    """The segments as a variable-length attention kernel takes them, each with its own run of keys."""

    queries: torch.Tensor  # [segments + 1]: where each segment's queries start
    keys: torch.Tensor  # [segments + 1]: where its keys start
    key_rows: torch.Tensor | None  # the row that each key comes from, if any row is shared
    max_queries: int
    max_keys: int


@dataclass(frozen=True)
class TrainedTokens:
    """The tokens of a micro-batch that the next-token loss is taken on. Each tensor is [trained tokens]."""

    rows: torch.Tensor  # the row that predicts each
    targets: torch.Tensor
    owners: torch.Tensor  # the index of the sequence that each belongs to
    distinct_rows: torch.Tensor  # `rows` without repeats, so it may be shorter

    @classmethod
    def of(
        cls, sequences: Iterable[tuple[int, Example, np.ndarray]], device: torch.device
    ) -> "TrainedTokens":
        """Find them from each sequence's index, labels and rows."""
        found = []
        for index, sequence, rows in sequences:
            trained = np.flatnonzero(sequence.labels[1:] != IGNORED)
            found.append((rows[trained], sequence.labels[trained + 1], np.full(len(trained), index)))
        columns = [np.concatenate(column) for column in zip(*found, strict=True)]
        return cls(*(to_device(column, device) for column in (*columns, np.unique(columns[0]))))

    def summed(self, losses: torch.Tensor, sequences: int) -> torch.Tensor:
        """Add up these tokens' losses into one for each sequence, [sequences]."""
        return losses.new_zeros(sequences).index_add(0, self.owners, losses)


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch in one row of tokens."""

    ids: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]: each token's position in its example
    segments: list[Segment]  # in the order of their rows
    trained: TrainedTokens
    rows: list[np.ndarray]  # for each example, in the order given, the row of each of its tokens
    # For each picture whose tokens all see one another: its rows, and all of its example's up to its end.
    pictures: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    _derived: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False)

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.rows))

    @cached_property
    def shares_rows(self) -> bool:
        return any(segment.shared for segment in self.segments)

    @cached_property
    def bounds(self) -> VarlenBounds:
        device, own = self.ids.device, np.array([s.end - s.start for s in self.segments])
        seen = own + [s.shared for s in self.segments]
        key_rows = np.concatenate([s.host_rows for s in self.segments])
        rows = to_device(key_rows, device) if self.shares_rows else None
        queries, keys = (to_device(np.cumsum([0, *sizes]).astype(np.int32), device) for sizes in (own, seen))
        return VarlenBounds(queries, keys, rows, int(own.max()), int(seen.max()))

    def derived(self, make: Callable[..., T], *args: Any) -> T:
        """Return `make(self, *args)`, which is computed once and then shared by all the layers."""
        if (key := (make, *args)) not in self._derived:
            self._derived[key] = make(self, *args)
        return self._derived[key]


def without_tail(sequence: Example) -> Example:
    """Drop the tokens that no trained token follows. The labels are then one longer than the ids."""
    end = int(np.flatnonzero(sequence.labels != IGNORED).max(initial=1))
    return sequence._replace(ids=sequence.ids[:end], labels=sequence.labels[: end + 1])


def _in_packing_order(examples: Sequence[Example], share: bool) -> Iterator[tuple[int, Example, int]]:
    """Yield each example's index, the example, and how many of its tokens it shares with the one before.

    Once they are sorted, no example shares more with any earlier one than with the one just before it.
    """
    before = np.empty(0)
    for index, example in sorted(enumerate(examples), key=lambda e: e[1].ids.tobytes() if share else b""):
        limit = min(len(before), len(example.ids) - 1)
        differing = np.flatnonzero(before[:limit] != example.ids[:limit])
        shared = int(differing[0]) if len(differing) else limit
        yield index, example, shared if shared >= MIN_SHARED_TOKENS else 0
        before = example.ids if share else before


def row_count(examples: Sequence[Example], share: bool) -> int:
    """Return the number of rows that `pack` would make."""
    return sum(len(example.ids) - shared for _, example, shared in _in_packing_order(examples, share))


def pack(
    examples: Sequence[Example], share: bool, device: torch.device, whole_pictures: bool = False
) -> PackedBatch:
    """Lay examples end to end. With `share`, those that start alike use the same rows for that prefix."""
    ids, positions, segments, placed, pictures = [], [], [], [], []
    rows, end = np.empty(0, np.int64), 0
    for index, example, shared in _in_packing_order(examples, share):
        start, end = end, end + len(example.ids) - shared
        rows = np.concatenate([rows[:shared], np.arange(start, end)])
        ids.append(example.ids[shared:])
        positions.append(np.arange(shared, len(example.ids)))
        segments.append(Segment(example.number, start, end, shared, rows, device))
        placed.append((index, example, rows))
        for first, last in runs(example.ids) if whole_pictures else ():
            if last > shared:
                pictures.append(
                    (to_device(rows[max(first, shared) : last], device), to_device(rows[:last], device))
                )
    return PackedBatch(
        ids=to_device(np.concatenate(ids).clip(0), device),
        positions=to_device(np.concatenate(positions), device),
        segments=segments,
        trained=TrainedTokens.of(placed, device),
        rows=[rows for _, _, rows in sorted(placed, key=lambda each: each[0])],
        pictures=pictures,
    )


def in_chunks(packed: PackedBatch, size: int) -> PackedBatch:
    """Cut every example into segments of `size` positions, which turns causal attention into Llama 4's."""
    segments = []
    for whole in packed.segments:
        for first in range(whole.shared // size * size, len(whole.host_rows), size):
            rows, shared = whole.host_rows[first : first + size], max(0, whole.shared - first)
            start, end = int(rows[shared]), int(rows[-1]) + 1
            segments.append(replace(whole, start=start, end=end, shared=shared, host_rows=rows))
    return replace(packed, segments=segments)


class Span(NamedTuple):
    """Consecutive rows that belong to the same examples."""

    start: int
    end: int
    parent: int  # the index of the span whose state it continues, or -1


def spans_of(packed: PackedBatch) -> list[Span]:
    """Return the spans in the order of their rows, in which a parent comes before its children."""
    row_before = {s.start: int(s.host_rows[s.shared - 1]) if s.shared else None for s in packed.segments}
    branches = {row + 1 for row in row_before.values() if row is not None}
    spans = list(pairwise(sorted({*row_before, *branches, len(packed.ids)})))
    by_last_row: dict[int | None, int] = {end - 1: index for index, (_, end) in enumerate(spans)}
    return [Span(start, end, by_last_row.get(row_before.get(start, start - 1), -1)) for start, end in spans]
