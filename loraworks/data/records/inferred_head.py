"""Choosing the head of an encoder that was given none, from the first rows of its data."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, TypeVar

from loraworks.data.readers.rows import ReadOptions, RowStats
from loraworks.data.readers.sources import Uploads, find_source
from loraworks.data.records.columns import computed_column, find_column, normalised
from loraworks.data.records.detection import listed_columns, matches_by_shape
from loraworks.data.records.row_converter import RowConverter
from loraworks.data.records.values import is_blank, parsed_if_possible
from loraworks.errors import SpecError, encodable
from loraworks.spec import Columns, Dataset, DataSpec, Head

AnySpec = TypeVar("AnySpec", bound=DataSpec)

_ROWS, _CHARS = 1000, 2**22
_LABEL_NAMES = frozenset(
    "label labels label_text label_name gold_label category class intent sentiment emotion topic target tag "
    "is_duplicate".split()
)
_MAY_BE_TEXT = ("target", "topic", "tag")  # such a column has labels only if its values repeat
# These repeat as labels do, but describe where a row came from.
_NOT_LABELS = re.compile(r"(.*_)?(id|idx|index|split|subset|source|dataset|date|time|weight)")
_LONGEST_LABEL = 100
_ROWS_TO_EXPECT_REPEATS = 20
_LISTED = 6


def with_inferred_head(spec: AnySpec, dataset: Dataset, uploads: Uploads) -> AnySpec:
    """Return the spec with a classification head on the dataset's column of labels.

    Raises a `SpecError` unless exactly one column is that. `columns.text` is set too, if the text's column
    has a name that no shape knows.
    """
    source, given = find_source(dataset, uploads), dataset.columns or spec.columns
    converter = RowConverter(spec, given, [], [])
    options = ReadOptions(RowStats(), converter.header_strength, converter.by_position, spec.encoding)
    cells, size = dict[str, list[Any]](), 0
    for row in islice(source.rows(options), _ROWS):
        for name, cell in row.fields.items() if isinstance(row.fields, dict) else ():
            cells.setdefault(name, []).extend([] if is_blank(cell) else [cell])
        if (size := size + len(str(row.fields))) > _CHARS:
            break

    taken = _columns_in_use(spec, given, list(cells))
    free = {name: values for name, values in cells.items() if values and name not in taken}
    named = [name for name in free if normalised(name) in _LABEL_NAMES]
    labels = [name for name in named if _may_be_labels(free[name], normalised(name) in _MAY_BE_TEXT)]
    if not named:
        labels = [
            name for name in free if not _NOT_LABELS.fullmatch(normalised(name)) and _repeat(free[name])
        ]
    joined = [name for name in labels if _joins_labels(free[name])]
    labels = [name for name in labels if name not in joined]
    others = [name for name in free if name not in labels]
    if len(labels) == 2:
        labels = _names_rather_than_numbers(labels, free)
    if len(labels) != 1:
        raise SpecError(
            encodable(_why_no_head(source.name, list(cells), labels, [*named, *joined], free)), "heads"
        )

    (label,) = labels
    column = int(label) if converter.by_position else label
    changes: dict[str, Any] = {"heads": [Head(name=_head_name(label), kind="classification", column=column)]}
    if not given and not matches_by_shape(others, {}, has_heads=True):
        texts = [name for name in others if any(isinstance(v, str) and " " in v.strip() for v in free[name])]
        if len(texts := texts or others) != 1:
            raise SpecError(
                encodable(
                    f'{source.name} has labels in "{label}", but it is not clear which text they belong to: '
                    f"{listed_columns(list(cells))}. Set columns.text=NAME, and for a pair of texts also "
                    "columns.text_pair=NAME."
                ),
                "columns",
            )
        changes["columns"] = Columns(text=texts[0])
    return spec.model_copy(update=changes)


def note_on_inferred_head(before: DataSpec, after: DataSpec) -> str:
    (head,) = after.heads
    text = f' from the text in "{after.columns.text}"' if after.columns and not before.columns else ""
    return (
        "The base model is an encoder and no heads are set, so a classification head learns the column "
        f'"{head.column}"{text}. That is the same as {_setting(str(head.column))}.'
    )


def _columns_in_use(spec: DataSpec, given: Columns | None, names: Sequence[str]) -> set[str | None]:
    """Return the columns that other settings read or ignore."""
    references = [
        *(given.model_dump(exclude_none=True).values() if given else ()),
        *spec.ignore_columns,
        spec.filter.score_column if spec.filter else None,
        spec.curriculum.difficulty_column if spec.curriculum else None,
    ]
    used: set[str | None] = set()
    for reference in filter(None, references):
        computed = computed_column(reference, names)
        used |= {path[0] for path in computed.paths.values()} if computed else {find_column(reference, names)}
    return used


def _is_fraction(cell: Any) -> bool:
    return bool(re.fullmatch(r"-?\d*\.\d*[1-9]\d*(e[-+]?\d+)?", str(cell).strip()))


def _is_list(cell: Any) -> bool:
    return isinstance(parsed_if_possible(cell), list | dict)


def _joins_labels(cells: Sequence[Any]) -> bool:
    """Say whether cells such as `3,7` list labels that other rows have alone, unlike `Paris, France`."""
    values = {str(cell).strip() for cell in cells}
    parts = [part.strip() for value in values if "," in value for part in value.split(",")]
    return 2 * sum(part in values for part in parts) > len(parts)


def _may_be_labels(cells: Sequence[Any], must_repeat: bool = True) -> bool:
    if any(_is_list(cell) or _is_fraction(cell) or len(str(cell)) > _LONGEST_LABEL for cell in cells):
        return False
    repeats = len(cells) < _ROWS_TO_EXPECT_REPEATS or len(set(map(str, cells))) <= 0.9 * len(cells)
    return repeats or not must_repeat


def _names_rather_than_numbers(two: list[str], cells: dict[str, list[Any]]) -> list[str]:
    """Keep only the column of names, if the other has a number for each, as `label` has for `label_text`."""
    first, second = (list(map(str, cells[name])) for name in two)
    pairs = set(zip(first, second, strict=False))
    if len(first) != len(second) or not 1 < len(pairs) == len(set(first)) == len(set(second)):
        return two
    return [name for name in two if not all(str(cell).isdecimal() for cell in cells[name])] or two


def _repeat(cells: Sequence[Any]) -> bool:
    """Say whether a column looks like labels by its cells alone."""
    return _may_be_labels(cells) and 2 <= len(set(map(str, cells))) <= len(cells) / 4


def _head_name(column: str) -> str:
    name = re.sub(r"[^a-z0-9_]+", "_", normalised(column)).strip("_")[:100]
    return name if name[:1].isalpha() and name not in ("next_token", "router", "preference") else "label"


def _setting(column: str, kind: str = "classification") -> str:
    written = column if re.fullmatch(r"\w+", column) else f'"{column[:60]}"'
    return f"heads=[{{name: {_head_name(column)}, kind: {kind}, column: {written}}}]"


def _why_no_head(
    file: str, names: list[str], labels: list[str], named: list[str], cells: dict[str, list[Any]]
) -> str:
    start = "base_model, which is an encoder, predicts no next token, so it needs a head."
    if labels:
        listed = ", ".join(f'"{name[:60]}"' for name in labels[:_LISTED])
        return (
            f"{start} In {file}, more than one column looks like labels: {listed}. Choose one, as in "
            f"{_setting(labels[0])}, or list a head for each."
        )
    for name in [*named, *(name for name in cells if normalised(name) == "score")]:
        if any(map(_is_fraction, cells[name])) and not any(map(_is_list, cells[name])):
            return (
                f'{start} In {file}, "{name}" has numbers. To learn them, set {_setting(name, "regression")}.'
            )
        if any(map(_is_list, cells[name])) or _joins_labels(cells[name]):
            return (
                f'{start} In {file}, "{name}" has lists. If a row has several labels, set '
                f"{_setting(name, 'multi_label')}. For a label on each word, use kind: classification and "
                "level: token."
            )
    return (
        f"{start} No column of {file} looks like labels: {listed_columns(names)}. Set {_setting('NAME')}, "
        "or use a decoder."
    )
