"""Converting one row to a record: finding its shape, building it, and collecting what is left over."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from loraworks.data.readers.rows import Row, RowError
from loraworks.data.records.columns import (
    MISSING,
    ComputedColumn,
    Path,
    computed_column,
    find_column,
    is_position,
    outside_paths,
    placeholders,
    without_indexes,
)
from loraworks.data.records.detection import Match, listed_columns, matches_by_shape, why_unclear
from loraworks.data.records.picture_columns import has_picture_column, holds_pictures, pictures_in_cell
from loraworks.data.records.pictures import MARKER, PictureReader
from loraworks.data.records.questions import quoted
from loraworks.data.records.record import Record
from loraworks.data.records.row_pictures import RowPictures
from loraworks.data.records.shapes import prompt
from loraworks.data.records.shapes.shape import NestedShape, RowParts, Shape, SkipRow
from loraworks.data.records.shapes.table import NESTED_SHAPES, SHAPES
from loraworks.data.records.unused_fields import UnusedField, UnusedFields
from loraworks.data.records.values import as_flag, is_blank, parsed_if_possible
from loraworks.errors import DataError, encodable
from loraworks.spec import Columns, DataSpec

Names = tuple[str, ...]
Fields = dict[str, Any]
Reference = str | int  # what a setting says to name a column

_FLAG_SETTINGS = {"train_if": True, "skip_if": False}  # each with the value that means "train"


@dataclass(frozen=True)
class _Layout:
    """What follows from a row's column names alone. It is worked out once for each set of names."""

    computed: list[ComputedColumn]
    inner_paths: dict[str, list[Path]]  # for each column that paths reach into, the rest of those paths
    candidates: Names  # the columns that a shape may use, including the computed ones
    accounted: Names  # the columns that are reported if no shape uses them
    ignored: dict[str, str]  # the columns that `ignore_columns` names, each with its entry
    ignored_inside: frozenset[str]  # its other entries
    matches: list[list[Match]]
    nested: NestedShape | None


class ConvertedRow(NamedTuple):
    record: Record
    match: Match
    unused: list[UnusedField]
    notes: list[str]
    fields: Fields  # the row's own columns and the computed ones


class RowConverter:
    """Converts the rows of one dataset."""

    def __init__(
        self,
        spec: DataSpec,
        columns: Columns | None,
        labels: Sequence[Reference],
        others: Sequence[Reference],
        shapes: Sequence[Shape] = SHAPES,
        pictures: PictureReader | None = None,
    ) -> None:
        """`labels` and `others` are the columns that other settings read. No shape may guess at `labels`."""
        self._spec, self._shapes = spec, shapes
        self.given: dict[str, Reference] = columns.model_dump(exclude_none=True) if columns else {}
        self._flags = {name: self.given.pop(name) for name in _FLAG_SETTINGS if name in self.given}
        self.label_column = self.given.pop("label", None)
        self.pictures = RowPictures(
            self.given.pop("images", None), spec.ignore_columns, pictures or PictureReader()
        )
        self._labels = [
            *labels,
            *self._flags.values(),
            *filter(None, [self.label_column, self.pictures.column]),
        ]
        self._others = others
        self._references = [*self.given.values(), *self._labels, *others]
        self.by_position = any(map(is_position, [*self.given.values(), *labels]))
        self.used_paths = {without_indexes(tuple(str(each).split("."))) for each in self._references}
        self.ignored_found: set[str] = set()
        self.flags_not_found = dict(self._flags)  # those of them that no row has had a value for
        self.usual: Match | None = None
        self._layout = lru_cache(256)(self._make_layout)
        self._find = lru_cache(4096)(find_column)

    def _make_layout(self, own: Names) -> _Layout:
        computed = [c for reference in self._references if (c := computed_column(reference, own))]
        names = (*own, *dict.fromkeys(column.reference for column in computed))
        claimed = {find_column(reference, names) for reference in self.given.values()}
        read_elsewhere = {find_column(reference, names) for reference in self._labels} - claimed
        found = {entry: find_column(entry, own) for entry in self._spec.ignore_columns}
        ignored = {column: entry for entry, column in found.items() if column}
        inner_paths: dict[str, list[Path]] = {}
        for path in (path for column in computed for path in column.paths.values()):
            inner_paths.setdefault(path[0], []).append(path[1:])
        # A column that a path or a template takes the main text from plays no other part.
        main = [reference for part, reference in self.given.items() if part not in ("system", "tools")]
        sources = {path[0] for c in computed if c.reference in main for path in c.paths.values()}
        hidden = (read_elsewhere | sources | ignored.keys()) - claimed
        candidates = tuple(name for name in names if name not in hidden)
        numbers = {find_column(reference, names) for reference in self._others}
        matches = matches_by_shape(candidates, self.given, bool(self._spec.heads), self._shapes)
        return _Layout(
            computed,
            inner_paths,
            candidates,
            tuple(name for name in own if name not in read_elsewhere | numbers),
            ignored,
            frozenset(entry for entry, column in found.items() if not column),
            matches,
            None if matches else next((shape for shape in NESTED_SHAPES if shape.column in own), None),
        )

    def header_strength(self, cells: Sequence[str]) -> int:
        """Return how many of these names make up a shape, or 0 if they are not a header that is known."""
        names = tuple(cell for cell in cells if 0 < len(cell) < 200)
        named = {part: column for part, column in self.given.items() if not is_position(column)}
        computed = [c.reference for reference in named.values() if (c := computed_column(reference, names))]
        groups = matches_by_shape([*names, *computed], named, bool(self._spec.heads), self._shapes)
        # One name says too little about a shape that is recognised by its cells.
        sizes = [len(g[0].required) for g in groups if len(g[0].required) > 1 or not g[0].shape.matches]
        sizes += [
            len(c.paths) for reference in computed if sizes and (c := computed_column(reference, names))
        ]
        return max(sizes, default=int(any(shape.column in names for shape in NESTED_SHAPES)))

    def flattened(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Replace each row that holds a list of examples with one row for each example."""
        for row in rows:
            if isinstance(row.fields, dict) and (nested := self._layout(tuple(row.fields)).nested):
                try:
                    yield from (row._replace(fields=fields) for fields in nested.split(row.fields))
                except RowError as error:
                    yield row._replace(fields=error)
            else:
                yield row

    def find_usual_shape(self, first_rows: Sequence[Row]) -> None:
        """Find the commonest match among the first rows. It decides for rows that are unclear alone."""
        rows = [(row, row.fields) for row in first_rows if isinstance(row.fields, dict)]
        if not rows:
            return
        found = []
        for row, fields in rows:
            ignored = self._layout(tuple(fields)).ignored
            self.pictures.look_at({n: v for n, v in fields.items() if n not in ignored})
            fields = self._without_pictures(fields)[0]
            layout = self._layout(tuple(fields))
            try:
                found.append((row, layout, _matching(layout, _with_computed(layout, fields))))
            except RowError:
                continue  # it is reported when the row is converted
        clear = Counter(matches[0] for _, _, matches in found if len(matches) == 1)
        if clear.total() * 2 < len(found):
            row, layout, matches = next(each for each in found if len(each[2]) != 1)
            if matches or not clear:
                raise DataError(
                    encodable(f"{row.place}: {self._why_unclear(row, layout, matches)}"), "columns"
                )
        label = {"label": self.label_column} if self.label_column else {}
        label |= {"images": self.pictures.column} if self.pictures.column else {}
        for part, wanted in (self.given | self._flags | label).items() if found else ():
            cells = (
                _with_computed(layout, self._without_pictures(row.fields)[0]) for row, layout, _ in found
            )
            values = (self.cell(each, wanted, MISSING) for each in cells)
            # A flag may well be on a few rows only.
            if all(value is MISSING for value in values) and (
                part not in self._flags or len(first_rows) < 100
            ):
                problem = why_unclear(tuple(rows[0][1]), {part: wanted}, [])
                raise DataError(encodable(f"{rows[0][0].place}: {problem}"), f"columns.{part}")
        self.usual = max(clear, key=lambda match: (clear[match], len(match.required)), default=None)

    def notes_on_prompt(self, first_rows: Sequence[Row]) -> Iterator[str]:
        """Warn of each column of pictures that `columns.prompt` reads as text."""
        if (wanted := self.given.get("prompt")) is None:
            return
        rows = [self._without_pictures(row.fields)[0] for row in first_rows if isinstance(row.fields, dict)]
        for name in dict.fromkeys(placeholders(wanted) or [str(wanted)]):
            if sum(holds_pictures(self.cell(fields, name)) for fields in rows) * 2 > len(rows):
                yield (
                    f'columns.prompt reads "{name[:200]}" as text, so the model does not see its pictures. '
                    f"To show them, also set columns.images={quoted(name[:200])}."
                )

    def _why_unclear(self, row: Row | Fields, layout: _Layout, matches: Sequence[Match]) -> str:
        fields = row.fields if isinstance(row, Row) else row
        assert isinstance(fields, dict)
        available = _with_computed(layout, fields)
        absent = {
            part: wanted for part, wanted in self.given.items() if not find_column(wanted, tuple(available))
        }
        if self._spec.reads_prompts() and not (absent or matches):
            return (
                f"{listed_columns(tuple(fields))}, and none of them is known to hold a prompt. Set "
                'columns.prompt=NAME, or join several columns with a template such as "{a} {b}".'
            )
        problem = why_unclear(tuple(fields), absent, matches)
        pictures = next((name for name in fields if has_picture_column({name: fields[name]})), None)
        if pictures and not matches and absent.keys() <= {"prompt"}:
            problem += (
                f" To ask one question about every picture, set columns.images={quoted(pictures[:200])} and "
                f'columns.prompt="{{{pictures[:200]}}}QUESTION", with columns.completion.'
            )
        if not (absent or matches or self._spec.heads) and matches_by_shape(
            tuple(fields), {}, False, prompt.SHAPES
        ):
            problem += (
                " If the rows are prompts with no answers, have a model write the answers with `loraworks "
                "predict`, or set a grader to learn from rewards."
            )
        return problem

    def cell(self, fields: Fields, reference: Reference, default: Any = None) -> Any:
        column = self._find(reference, tuple(fields))
        return default if column is None else fields[column]

    def _without_pictures(self, own: Any) -> tuple[Fields, list[Any]]:
        """Return a row with a marker for each picture in the cell of `columns.images`, and those."""
        if self.pictures.column is None:
            return own, []
        if column := self._find(self.pictures.column, tuple(own)):
            pictures = pictures_in_cell(own[column])
            return own | {column: MARKER * len(pictures)}, pictures
        fields = _with_computed(self._layout(tuple(own)), own)
        return own, pictures_in_cell(self.cell(fields, self.pictures.column))

    def convert(self, own: Fields, table: str = "") -> ConvertedRow:
        """Raises `RowError` for a bad row, and `SkipRow` for one that is dropped. `table` is its file."""
        layout, (own, pictures) = self._layout(tuple(own)), self._without_pictures(own)
        fields = _with_computed(layout, own)
        match = self._match(layout, own, fields)
        columns = match.columns
        values = {part: fields[column] for part, column in columns.items() if column in fields}
        unused: list[UnusedField] = []
        row = RowParts(values, self._spec, columns, UnusedFields(unused, "", layout.ignored_inside))
        if self._flags:
            row.trained_turns = self._read_flags(fields)
            paths = (c.paths.get(c.reference) for c in layout.computed if c.reference in self._flags.values())
            row.flagged_column = next((p[0] for p in paths if p and p[0] in columns.values()), None)
        record = match.shape.build(row)
        if row.trained_turns is not None:
            raise RowError("it has a flag for each turn, but no list of messages.")
        for part, value in values.items():  # what the shape did not take
            if part in columns and not is_blank(value):
                unused.append(UnusedField(columns[part], value))
        if len(own) > len(columns) or layout.computed:
            self._add_unused_columns(unused, layout, own, columns)
        record = self.pictures.added_to(record, pictures, unused, row.notes, table)
        return ConvertedRow(record, match, unused, row.notes, fields)

    def _match(self, layout: _Layout, own: Fields, fields: Fields) -> Match:
        matches, usual = _matching(layout, fields), self.usual
        if usual and (len(matches) != 1 or matches[0] is not usual):
            matches = [match for match in matches if match.required == usual.required] or matches
            missing = [column for _, column in usual.required if column not in fields]
            # A labelled row that has lost its label must not pass as plain text.
            lesser = len(matches) == 1 and set(matches[0].columns.values()) < set(usual.columns.values())
            if missing and (not matches or (lesser and not usual.shape.matches)):
                raise RowError(f'it has no "{missing[0]}", as the other rows do.')
        if len(matches) != 1:
            raise RowError(self._why_unclear(own, layout, matches))
        return matches[0]

    def _add_unused_columns(
        self, unused: list[UnusedField], layout: _Layout, own: Fields, columns: Mapping[str, str]
    ) -> None:
        used = columns.values()
        for name in layout.accounted:
            if name in used:
                continue
            if name in layout.inner_paths:
                unused += (
                    UnusedField(*each) for each in outside_paths(name, own[name], layout.inner_paths[name])
                )
            elif name in layout.ignored:
                self.ignored_found.add(layout.ignored[name])
                unused.append(UnusedField(name, None))
            else:
                unused.append(UnusedField(name, own[name]))

    def _read_flags(self, fields: Fields) -> list[bool] | None:
        """Apply `columns.train_if` and `columns.skip_if`. If they name a list, return each turn's flag."""
        turns: list[bool] | None = None
        for setting, reference in self._flags.items():
            cell = parsed_if_possible(self.cell(fields, reference))
            trained = []
            for value in cell if isinstance(cell, list) else [cell]:
                if (flag := as_flag(value)) is None and not is_blank(value):
                    raise RowError(f'"{reference}", which columns.{setting} names, should be true or false.')
                if flag is not None:
                    self.flags_not_found.pop(setting, None)
                trained.append(flag in (None, _FLAG_SETTINGS[setting]))
            if isinstance(cell, list):
                turns = [one and other for one, other in zip(turns or trained, trained, strict=False)]
            elif not trained[0]:
                raise SkipRow(f"columns.{setting}")
        return turns


def _with_computed(layout: _Layout, own: Any) -> Fields:
    if not layout.computed:
        return own
    values = {column.reference: column.value(own) for column in layout.computed}
    return own | {name: value for name, value in values.items() if value is not MISSING}


def _matching(layout: _Layout, fields: Fields) -> list[Match]:
    """Return the ways to read a row as the first shape that both its names and its cells match."""
    for group in layout.matches:
        if layout.computed:
            group = [match for match in group if all(column in fields for _, column in match.required)]
        if group and (matches := group[0].shape.matches):
            group = [m for m in group if matches({p: fields[c] for p, c in m.columns.items() if c in fields})]
        if group:
            return group
    return []
