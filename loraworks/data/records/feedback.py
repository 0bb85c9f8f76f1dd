"""Reading the true-or-false label that says whether a row's answer is good, which KTO learns from.

A job that asks for such labels needs one in every row. Any other job with `objective: auto` has them read
from a column that TRL or LlamaFactory would use, and the counts decide afterwards what the data is. It is
labelled data only if that column has a false, and nothing but true and false: a column of classes, or one
that is true throughout, leaves the job supervised.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.columns import normalised
from loraworks.data.records.labels import NamedStats
from loraworks.data.records.row_converter import ConvertedRow, RowConverter
from loraworks.data.records.values import as_flag, is_blank
from loraworks.errors import DataError
from loraworks.spec import DataSpec

LABEL_COLUMNS = ("label", "kto_tag")
GOOD, BAD, _OTHER = "true", "false", "other"  # the keys of the counts
_NO_LABEL = (
    'it has no "{}" that says whether its answer is good, which KTO needs. If another column does, name it '
    "in columns.label."
)
NO_FEEDBACK = _NO_LABEL.format(LABEL_COLUMNS[0])


class FeedbackReader:
    """Sets the `label` of one dataset's records."""

    def __init__(self, spec: DataSpec, converter: RowConverter) -> None:
        self._converter, self._is_required = converter, spec.objective != "sft" and spec.asks_for_labels()
        self._may_infer = spec.requested_objective() == "auto" and not spec.heads and spec.train_on != "all"

    def read(self, row: ConvertedRow, counts: Counter[str]) -> None:
        """A column that is read as the label is taken out of the row's unused fields."""
        record = row.record
        if record.chosen is not None or not (self._is_required or (self._may_infer and record.messages)):
            return
        if record.messages is None:
            raise RowError(
                "it has no prompt and answer, which KTO learns from. Set columns.prompt and "
                "columns.completion."
            )
        if column := self._converter.label_column:
            record.label = _required_flag(self._converter.cell(row.fields, column), str(column))
            return
        field = next((f for f in row.unused if f.level == "column" and _is_label_column(f.path)), None)
        if self._is_required:
            record.label = _required_flag(field and field.value, field.path if field else LABEL_COLUMNS[0])
        elif field and not is_blank(field.value):
            record.label = {GOOD: True, BAD: False}.get(str(field.value).strip().lower())
            counts[_OTHER] += record.label is None
        if field and record.label is not None:
            row.unused.remove(field)


def _is_label_column(name: str) -> bool:
    return len(name) < 20 and normalised(name) in LABEL_COLUMNS


def _required_flag(cell: Any, column: str) -> bool:
    if is_blank(cell):
        raise RowError(_NO_LABEL.format(column))
    if (flag := as_flag(cell)) is None:
        raise RowError(f'"{column}" is {str(cell)[:40]}, but should be true or false.')
    return flag


def label_counts(datasets: Sequence[NamedStats]) -> Counter[str]:
    return sum((Counter(stats["feedback"]) for _, stats in datasets), Counter[str]())


def has_feedback(spec: DataSpec, datasets: Sequence[NamedStats]) -> bool:
    """Say whether the data is labelled answers. They have their own loss, so a mix is refused."""
    counts = label_counts(datasets)
    if spec.asks_for_labels():
        return bool(counts)
    if not counts[BAD] or counts[_OTHER]:
        return False
    if place := next(filter(None, (stats["first_without_feedback"] for _, stats in datasets)), None):
        raise DataError(
            f"{place} has no true-or-false label, but other rows do, and some are false. To train with KTO, "
            "label every row, or set objective=kto and skip_invalid_rows=true to leave such rows out. To "
            "learn all but the false ones, set columns.train_if to the label's column.",
            "columns",
        )
    return True


def has_stray_labels(spec: DataSpec, datasets: Sequence[NamedStats]) -> bool:
    """Say whether rows got a label though the data as a whole has none. It is then read again, as `sft`."""
    return bool(label_counts(datasets).keys() & {GOOD, BAD}) and not has_feedback(spec, datasets)


def refuse_equal_labels(training: Sequence[NamedStats]) -> None:
    counts, names = label_counts(training), ", ".join(name for name, _ in training)
    if not (counts[GOOD] and counts[BAD]):
        advice = ", or train on these with objective=sft" if counts[GOOD] else ""
        raise DataError(
            f"Every label in {names} is {GOOD if counts[GOOD] else BAD}, but KTO learns from the difference "
            f"between good and bad answers. Add rows of the other kind{advice}.",
            "columns.label",
        )
