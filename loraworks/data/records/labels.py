"""The heads' labels: reading them from cells, and working out each head's outputs from the data."""

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.values import as_json, as_text
from loraworks.errors import DataError, did_you_mean, encodable
from loraworks.spec import Head

MAX_LABELS = 100_000
_LARGEST = 1e18  # its square still fits in fp32

# A dataset's name, and the fields of its `RecordStats`. For each head, those count either the labels or
# the widths of the vectors.
NamedStats = tuple[str, Mapping[str, Any]]


class LabelReader:
    """Reads and checks the cells of one head's column."""

    def __init__(self, head: Head, any_label: bool = False) -> None:
        """With `any_label`, a label need not be one of those that the head lists."""
        self._any_label = any_label
        self.head, self._what = head, f'"{head.column}", which the head {head.name} learns,'
        self._listed = set(head.labels or ())
        self._width: int | None = None

    def read(self, cell: Any) -> Any:
        """Return the label, or None if there is none. A token head gets a list, which may hold None too."""
        if self.head.level == "example" or _is_blank(cell):
            return self._one(cell)
        if isinstance(cell, str):
            cell = as_json(cell, self._what) if cell.lstrip().startswith("[") else cell.split()
        if not isinstance(cell, list):
            raise RowError(f"{self._what} should be a list, with a label for each word or token.")
        return [None if each in (-100, "-100") else self._one(each) for each in cell]

    def count(self, label: Any, counts: Counter[str]) -> None:
        for one in label if self.head.level == "token" else [label]:
            if one is not None and self.head.has_labels:
                counts.update(one if isinstance(one, list) else [one])
            elif one is not None:
                counts[str(len(one) if isinstance(one, list) else 1)] += 1
        if len(counts) > MAX_LABELS:
            raise DataError(f"{self._what} has over {MAX_LABELS:,} different labels. Is it the right column?")

    def _one(self, cell: Any) -> Any:
        if _is_blank(cell):
            return None
        if self.head.kind == "classification":
            return self._label(cell)
        if self.head.kind == "regression":
            return self._number(cell)
        if isinstance(cell, str):
            listed = cell.lstrip().startswith("[")
            cell = as_json(cell, self._what) if listed else [part for part in cell.split(",") if part.strip()]
        items = cell if isinstance(cell, list) else [cell]
        if self.head.kind == "multi_label":
            return sorted(set(map(self._label, items)))
        self._width = self._width or len(items)
        if not items or len(items) != self._width:
            raise RowError(
                f"{self._what} has {len(items)} numbers, where {self._width or 'some'} are expected."
            )
        return list(map(self._number, items))

    def _label(self, cell: Any) -> str:
        # pandas writes whole numbers as 3.0 once a column has a gap.
        whole = isinstance(cell, float) and cell.is_integer()
        label = str(int(cell)) if whole else as_text(cell, self._what).strip()
        label = label[:-2] if label.endswith(".0") and label[:-2].isdecimal() else label
        if not 0 < len(label) <= 1024 or label != encodable(label):
            raise RowError(f"{self._what} should have labels of 1 to 1,024 characters of valid text.")
        if not (labels := self.head.labels) or label in self._listed:
            return label
        if label.isdecimal() and int(label) < len(labels) and not any(map(str.isdecimal, labels)):
            return labels[int(label)]
        if self._any_label:
            return label
        raise RowError(f'{self._what} is "{label[:60]}", not one of its labels.{did_you_mean(label, labels)}')

    def _number(self, cell: Any) -> float:
        try:
            if abs(number := float(cell)) < _LARGEST:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise RowError(f'{self._what} should hold finite numbers, but has "{str(cell)[:40]}".')


def _is_blank(cell: Any) -> bool:
    gap = isinstance(cell, float) and math.isnan(cell)
    return cell is None or gap or (isinstance(cell, str) and not cell.strip())


@dataclass(frozen=True)
class HeadOutputs:
    """A head, with the labels or the width that were found in the data."""

    head: Head
    labels: list[str]  # empty if the head predicts numbers
    width: int
    commonest: str | None

    @cached_property
    def index(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def same_as(self, other: "HeadOutputs") -> bool:
        alike = all(
            getattr(self.head, name) == getattr(other.head, name) for name in ("name", "kind", "level")
        )
        return alike and (self.labels, self.width) == (other.labels, other.width)

    def note(self) -> str | None:
        """Return a warning if two labels differ only in spelling."""
        seen: dict[str, str] = {}
        for label in self.labels:
            first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
            if first != label:
                return (
                    f'The head {self.head.name} learns "{first}" and "{label}" as different labels. If they '
                    "are one, spell them alike."
                )
        return None

    def notes_on_unseen_labels(self, name: str, counts: Mapping[str, int]) -> list[str]:
        """Return a warning if the held-out dataset `name` has labels that the training data lacks."""
        if not self.labels or not (unseen := [label for label in counts if label not in self.index]):
            return []
        others = f" and {len(unseen) - 1:,} other(s)" if len(unseen) > 1 else ""
        return [
            f'{name} has the label "{unseen[0]}"{others} for the head {self.head.name}, which the training '
            f"data never has. In {sum(counts[label] for label in unseen):,} case(s), the head therefore "
            f"counts as wrong, and adds nothing to the held-out loss.{did_you_mean(unseen[0], self.labels)}"
        ]

    def refuse_other_outputs(self, name: str, found: Collection[str]) -> None:
        """Raise an error if the dataset `name` has none of the head's labels, or vectors of another width."""
        param = f"heads.{self.head.name}"
        if self.labels and found and not any(each in self.index for each in found):
            first = next(iter(found))
            raise DataError(
                f'{name} has the label "{first}" for the head {self.head.name}, which the training data '
                f'never has, and none that it does have, such as "{self.commonest}".'
                f"{did_you_mean(first, self.labels)} Write the labels in the same way in both.",
                param,
            )
        for each in () if self.labels else found:
            if int(each) != self.width:
                raise DataError(
                    f"{name} has vectors of {each} numbers for the head {self.head.name}, but the training "
                    f"data's have {self.width}. Make them all one size.",
                    param,
                )


def can_be_fitted(outputs: int, width: int) -> bool:
    """Say whether a new head is small enough to start from a fit to the model's features."""
    return outputs <= 2048 and outputs * width <= 2**21


def resolve_heads(
    heads: Sequence[Head], training: Sequence[NamedStats], held_out: Sequence[NamedStats]
) -> list[HeadOutputs]:
    """Work out each head's outputs from the training data, and check the held-out data against them."""
    resolved = []
    for head in heads:
        counts: Counter[str] = Counter()
        for _, stats in training:
            counts.update(stats["labels"].get(head.name, {}))
        if not counts:
            columns = dict.fromkeys(f'"{column}"' for _, stats in training for column in stats["columns"])
            raise DataError(
                f'The head {head.name} learns the column "{head.column}", but no row of '
                f"{', '.join(name for name, _ in training)} has a value there. The columns are "
                f"{', '.join(columns)}.",
                f"heads.{head.name}",
            )
        commonest = counts.most_common(1)[0][0]
        if not head.has_labels:
            outputs = HeadOutputs(head, [], int(commonest), None)
        else:
            labels = head.labels or sorted(counts, key=lambda name: (len(name) * name.isdecimal(), name))
            outputs = HeadOutputs(head, labels, len(labels), commonest)
        if head.kind == "classification" and outputs.width < 2:
            raise DataError(
                f'The head {head.name} has only the label "{commonest}" in the column "{head.column}", so '
                "there is nothing to tell apart. Add rows with another.",
                f"heads.{head.name}",
            )
        for name, stats in (*training, *held_out):
            outputs.refuse_other_outputs(name, stats["labels"].get(head.name, ()))
        resolved.append(outputs)
    return resolved
