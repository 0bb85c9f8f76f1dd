"""The types that every reader shares: its options, the rows that it yields, and their counts."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from loraworks.data import limits
from loraworks.errors import DataError
from loraworks.system.sizes import format_size

ROW_TOO_LARGE = f"is larger than the limit of {format_size(limits.ROW_BYTES)} for a row. Split it up."
CODE_FENCE = re.compile(r"```[A-Za-z]*")  # Markdown's, as around data that was pasted from a chat


class RowError(Exception):
    """The reason that one row is invalid. It is shown after the row's place: `a.csv line 3: <message>`."""


class Row(NamedTuple):
    """One row of a file: its place, and either its fields by name or the reason that it is invalid."""

    file: str
    unit: str  # "line" or "row"
    number: int
    fields: dict[str, Any] | RowError
    continues: bool = False  # true for a chunk of a long text that continues in the next row

    @property
    def place(self) -> str:
        return f"{self.file} {self.unit} {self.number}"


class NumberLiteral(float):
    """A JSON number that remembers how it was written, so that `1.50` as an answer stays `1.50`."""

    text: str

    def __new__(cls, text: str) -> "NumberLiteral":
        number = super().__new__(cls, text)
        number.text = text
        return number


@dataclass
class RowStats:
    """The counts and notes about a dataset's rows, collected for the data report."""

    rows: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_sequences: Counter[str] = field(default_factory=Counter)  # from rows that keep other sequences
    invalid: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # of the first row
    labels: dict[str, Counter[str]] = field(default_factory=dict)  # by head
    picture_files: int = 0  # in its folder or zip

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < 100:
            self.notes.append(text)


@dataclass(frozen=True)
class ReadOptions:
    """The settings that affect how a file is read, and where to record notes about it."""

    stats: RowStats
    # Given column names, returns how many of them a known shape requires, or 0 if they match no shape.
    is_header: Callable[[Sequence[str]], int]
    by_position: bool = False  # whether `columns` gives positions instead of names
    encoding: str | None = None
    markers: tuple[str, str] | None = None  # the user's and the assistant's, in a transcript
    # For a file that is given back with predictions. A table then keeps its totals, the empty rows between
    # others and the columns that have no name, and each line of a text file is a row.
    keeps_all: bool = False
    on_delimited: Callable[[str, str], None] | None = None  # gets a CSV or TSV file's separator and encoding


class File(NamedTuple):
    name: str  # as the user knows it, such as "data.zip/train.csv"
    stream: IO[bytes]  # seekable


def check_unpacked(name: str, unpacked: int, packed: int) -> None:
    """Refuse an archive that unpacks to too many bytes, in all or for its compressed size."""
    if unpacked > limits.UNPACKED_BYTES:
        raise DataError(
            f"{name} unpacks to more than the limit of {format_size(limits.UNPACKED_BYTES)}. Split it "
            "into several datasets."
        )
    if unpacked > max(limits.PACKING_RATIO_ABOVE_BYTES, limits.PACKING_RATIO * packed):
        raise DataError(
            f"{name} unpacks to more than the limit of {limits.PACKING_RATIO} times its size. If it "
            "really is a dataset, send it as plain JSONL or CSV."
        )


def dataset_report(name: str, stats: Mapping[str, Any]) -> dict[str, Any]:
    """Build one dataset's entry in the data report from the fields of its `RowStats`."""
    notes = list(stats["notes"])
    for unit, counts in (("row", stats["dropped"]), ("sequence", stats["dropped_sequences"])):
        notes += [f"{name}: {count} {unit}(s) dropped: {reason}." for reason, count in counts.items()]
    return {
        "name": name,
        "shapes": dict(stats["shapes"]),
        "rows": stats["rows"],
        "kept": stats["rows"] - sum(stats["dropped"].values()),
        "dropped": dict(stats["dropped"]),
        "invalid": list(stats["invalid"]),
        "notes": notes,
    } | {counts: dict(stats[counts]) for counts in ("labels", "feedback") if stats.get(counts)}
