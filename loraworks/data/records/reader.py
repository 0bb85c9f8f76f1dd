"""Reading a dataset as records. Every row is yielded, counted as dropped, or reported as invalid."""

import math
import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from loraworks.data.readers.picture_files import PictureFiles
from loraworks.data.readers.rows import ReadOptions, Row, RowError, RowStats
from loraworks.data.readers.sources import Source, Uploads, find_source
from loraworks.data.records.accounting import UnusedFieldChecker
from loraworks.data.records.columns import MISSING
from loraworks.data.records.detection import listed_columns
from loraworks.data.records.feedback import BAD, GOOD, NO_FEEDBACK, FeedbackReader
from loraworks.data.records.items import column_text, value_at
from loraworks.data.records.labels import LabelReader, resolve_heads
from loraworks.data.records.pictures import PictureReader
from loraworks.data.records.quality import QualityFilter
from loraworks.data.records.record import Record, content_key
from loraworks.data.records.row_converter import ConvertedRow, RowConverter
from loraworks.data.records.shapes import prompt
from loraworks.data.records.shapes.conversation import NO_ANSWER
from loraworks.data.records.shapes.preference import EQUAL_SIDES
from loraworks.data.records.shapes.shape import SkipRow
from loraworks.data.records.shapes.table import SHAPES
from loraworks.data.records.transcripts import transcript_markers
from loraworks.errors import DataError, did_you_mean, encodable
from loraworks.spec import Dataset, DataSpec

NO_LABEL = "no label and no trained token"
LISTED_FAULTS = 20
_FIRST_ROWS = 100  # how many rows decide the usual shape
_ROWS_BETWEEN_QUESTIONS = 500


@dataclass
class RecordStats(RowStats):
    has_conversations: bool = False
    has_other_rows: bool = False  # than preference pairs
    # If there are preference pairs, the setting that would train on their better answers alone.
    supervised_setting: str | None = None
    feedback: Counter[str] = field(default_factory=Counter)  # the counts of KTO's labels
    first_without_feedback: str | None = None  # the place of the first row that has no such label


class RecordReader:
    """Iterate over it once, then call `finish`. Later stages hand their own invalid rows to `reject`."""

    def __init__(
        self,
        source: Source,
        dataset: Dataset,
        spec: DataSpec,
        *,
        held_out: bool = False,
        extra: str | int | None = None,
        harmless: Sequence[str | int] = (),
        any_label: bool = False,
    ) -> None:
        """Each record carries its cell of the column `extra`. Columns in `harmless` are never questioned.

        With `any_label`, a row may have a label that its head does not list.
        """
        self.source, self.stats = source, RecordStats()
        self._spec, self._held_out, self._extra = spec, held_out, extra
        self._filter = QualityFilter(spec.filter) if spec.filter and not held_out else None
        self._score_column = spec.filter.score_column if spec.filter else None
        self._difficulty_column = spec.curriculum.difficulty_column if spec.curriculum else None
        self._labels = [LabelReader(head, any_label) for head in spec.heads]
        self.picture_files = PictureFiles(source, spec.encoding)
        self.pictures = PictureReader(self.picture_files)
        self._converter = RowConverter(
            spec,
            dataset.columns or spec.columns,
            [*(head.column for head in spec.heads), *filter(None, [extra])],
            [*filter(None, [self._score_column, self._difficulty_column]), *harmless],
            prompt.SHAPES if spec.reads_prompts() else SHAPES,
            self.pictures,
        )
        self._unused_fields = UnusedFieldChecker(spec, self._converter.given, self._converter.used_paths)
        self._feedback = FeedbackReader(spec, self._converter)
        self._reads_prompts, self._graded_columns = spec.reads_prompts(), spec.graded_columns()
        self._unanswered, self._unlabelled, self._deadline = 0, 0, math.inf
        self.as_first_release = False  # if so, equal pairs are kept, and unused fields change nothing

    def __iter__(self) -> Iterator[Record]:
        converter, stats = self._converter, self.stats
        markers = transcript_markers(self._spec)
        converter.pictures.finds_columns = not self.as_first_release
        options = ReadOptions(
            stats, converter.header_strength, converter.by_position, self._spec.encoding, markers
        )
        rows = converter.flattened(self.source.rows(options))
        first_rows = take_first_rows(rows)
        names = next((row.fields for row in first_rows if isinstance(row.fields, dict)), {})
        stats.columns = [encodable(name[:60]) for name in list(names)[:30]]
        converter.find_usual_shape(first_rows)
        for note in converter.notes_on_prompt(first_rows):
            self.note(encodable(note))
        self._refuse_missing_columns(first_rows)
        for index, row in enumerate(chain(first_rows, rows)):
            stats.rows += 1
            if stats.rows % _ROWS_BETWEEN_QUESTIONS == 0:
                self._raise_questions()
            try:
                record = self._record(row, index)
            except RowError as error:
                self.reject(row.place, error)
            except SkipRow as reason:
                stats.dropped[str(reason)] += 1
            except DataError as error:
                raise DataError(encodable(f"{row.place}: {error.message}"), error.param) from None
            else:
                yield record
            if time.monotonic() > self._deadline:
                return

    def _refuse_missing_columns(self, first_rows: Sequence[Row]) -> None:
        """Raise one error, and not one for each row, if none of the first rows has what the grader reads."""
        items = [(row.place, row.fields) for row in first_rows if isinstance(row.fields, dict)]
        for variable in self._graded_columns if items else ():
            if all(value_at(variable.path, fields) is MISSING for _, fields in items):
                try:
                    column_text(variable, items[0][1])
                except RowError as error:
                    raise DataError(encodable(f"{items[0][0]}: {error}"), "grader") from None

    def read_until(self, deadline: float) -> bool:
        """Read and discard rows until this `time.monotonic()`. Return whether all of them were read."""
        self._deadline = deadline
        for _ in self:
            pass
        return time.monotonic() <= deadline

    def note(self, text: str) -> None:
        """Add a sentence about this dataset to the report."""
        self.stats.note(f"{self.source.name}: {text}")

    def reject(self, place: str, error: RowError) -> None:
        self._unanswered += str(error) == NO_ANSWER
        self._unlabelled += str(error) == NO_FEEDBACK
        self.stats.dropped["invalid"] += 1
        if len(self.stats.invalid) < LISTED_FAULTS:
            # Quoted user text may hold the very bytes that are at fault.
            self.stats.invalid.append(encodable(f"{place}: {error}"))
        elif not self._spec.skip_invalid_rows:
            self.raise_faults(more=True)

    def raise_faults(self, *, more: bool = False) -> None:
        """Raise an error for the invalid rows and the doubtful fields that have been seen so far."""
        self._raise_questions()
        stats = self.stats
        if stats.invalid and not self._spec.skip_invalid_rows:
            self._refuse_common_fault(more)
            count = f"more than {LISTED_FAULTS}" if more else len(stats.invalid)
            heading = [f"{self.source.name} has {count} bad rows:"] if len(stats.invalid) > 1 else []
            advice = "Fix the file, or set skip_invalid_rows=true to leave bad rows out."
            raise DataError("\n".join([*heading, *stats.invalid, advice]))

    def _raise_questions(self) -> None:
        if not self.as_first_release:
            self._unused_fields.raise_questions()

    def _refuse_common_fault(self, more: bool) -> None:
        """Raise one error, and not one for each row, if every row so far lacks its answer or its label."""
        scope = f"no row of the first {self.stats.rows}" if more else "no row"
        if self._unlabelled == self.stats.rows:
            raise DataError(
                f'{self.source.name}: {scope} has a "label" that says whether its answer is good, which KTO '
                f"needs. Name that column in columns.label: {listed_columns(self.stats.columns)}.",
                "columns.label",
            )
        if self._unanswered == self.stats.rows:
            raise DataError(
                f"{self.source.name}: {scope} has an assistant turn to learn from. Add the answers. If they "
                "have a column of their own, name it in columns.completion, and the messages in "
                "columns.prompt. To learn from rewards instead, set a grader."
            )

    def finish(self) -> None:
        """Raise an error if the dataset cannot be used, and add the notes that need all of its rows."""
        stats, name = self.stats, self.source.name
        if not stats.rows:
            raise DataError(f"{name} is empty: it has no rows. Check that it was saved whole.")
        self._refuse_common_fault(more=False)
        self.raise_faults()
        if stats.dropped.total() >= stats.rows:
            if stats.dropped[NO_LABEL] and not stats.labels:
                resolve_heads(self._spec.heads, [(name, vars(stats))], [])  # which names the missing column
            reasons = ", ".join(f"{reason}: {count}" for reason, count in stats.dropped.items())
            if "max_seq_length" in reasons:
                reasons += ". Raise that setting, or use a model with a longer context"
            problem = f"{name} has nothing left to learn from. Dropped: {reasons}."
            raise DataError("\n".join([problem, *stats.invalid]))
        # These bypass the limit on notes, because the report must account for every field and setting.
        if unused := self._unused_fields.note():
            stats.notes.append(f"{name}: {unused}")
        if (unnamed := stats.picture_files - sum(map(bool, self.pictures.digests.values()))) > 0:
            stats.notes.append(f"{name}: {unnamed:,} picture(s) are named by no row, and were not read.")
        stats.notes += self._notes_on_unused_settings()

    def _notes_on_unused_settings(self) -> Iterator[str]:
        spec, name = self._spec, self.source.name
        read_as = self.stats.shapes
        if transcript_markers(spec) and not any(
            s.startswith(("text", "preference", "pair (completion")) for s in read_as
        ):
            yield f"{name} has no transcripts, so user_marker and assistant_marker were not used."
        for setting in ("system_prompt", "chat_template", "chat_template_kwargs"):
            if getattr(spec, setting, None) and not self.stats.has_conversations:
                yield f"{name} has no conversations, so {setting} was not used on it."
        for setting, column in self._converter.flags_not_found.items():
            yield f'no row of {name} has a value in "{column}", so columns.{setting} left nothing out.'
        found = self._converter.ignored_found | self._unused_fields.ignored_found
        for entry in spec.ignore_columns:
            if entry not in found and not self._held_out:
                hint = did_you_mean(entry, set(self.stats.columns) - {entry})
                yield f'{name} has no unused field "{entry}" for ignore_columns to ignore.{hint}'

    def _record(self, row: Row, index: int) -> Record:
        if isinstance(row.fields, RowError):
            raise row.fields
        converted = self._converter.convert(row.fields, row.file)
        record, stats = converted.record, self.stats
        record.row, record.place, record.continues = index, row.place, row.continues
        try:
            record.key = content_key(record)
        except UnicodeEncodeError:
            raise RowError(
                "it has bytes that are not valid text. Save it as UTF-8, or set encoding."
            ) from None
        if self._reads_prompts:
            record.item = row.fields
            for variable in self._graded_columns:
                column_text(variable, row.fields)
        score = self._read_other_columns(record, converted.fields)
        if not self.as_first_release:
            self._feedback.read(converted, stats.feedback)
        self._count(converted)
        if record.chosen and record.chosen == record.rejected and not self.as_first_release:
            raise SkipRow(EQUAL_SIDES)
        if self._filter and (rule := self._filter.broken_rule(record, score)):
            raise SkipRow(rule)
        self._unused_fields.add(converted.unused, record, converted.match.columns)
        if record.label is not None:
            stats.feedback[GOOD if record.label else BAD] += 1
        elif stats.first_without_feedback is None:
            stats.first_without_feedback = encodable(record.place)
        for labels in self._labels:
            if (label := (record.targets or {}).get(labels.head.name)) is not None:
                labels.count(label, stats.labels.setdefault(labels.head.name, Counter()))
        return record

    def _read_other_columns(self, record: Record, fields: dict[str, Any]) -> float | None:
        """Read the columns that the heads, the curriculum and the filter name. Return the filter's score."""
        cell = self._converter.cell
        if self._labels:
            read = {
                labels.head.name: labels.read(cell(fields, labels.head.column)) for labels in self._labels
            }
            record.targets = {name: label for name, label in read.items() if label is not None} or None
        if self._extra:
            record.extra = cell(fields, self._extra)
        if (column := self._difficulty_column) and not self._held_out:
            record.difficulty = _number(cell(fields, column), column, "curriculum.difficulty_column")
        if (column := self._score_column) and not self._held_out:
            return _number(cell(fields, column), column, "filter.score_column")
        return None

    def _count(self, converted: ConvertedRow) -> None:
        stats, record = self.stats, converted.record
        stats.shapes[converted.match.description] += 1
        stats.has_conversations |= record.messages is not None
        if record.chosen is None:
            stats.has_other_rows = True
        elif stats.supervised_setting is None:
            stats.supervised_setting = _supervised_setting(converted, "chosen" in self._converter.given)
        for note in converted.notes:
            self.note(note)


def _supervised_setting(converted: ConvertedRow, is_given: bool) -> str:
    columns = converted.match.columns
    if "chosen" not in columns:
        return f"ignore_columns=[{columns['rejected']}]"
    instead = " in place of columns.chosen and columns.rejected" if is_given else ""
    return f"columns.completion={columns['chosen']}{instead}"


def take_first_rows(rows: Iterator[Row]) -> list[Row]:
    """Take the first rows, or fewer of them if they are large."""
    first, size = [], 0
    for row in rows:
        first.append(row)
        size += len(str(row.fields))
        if len(first) == _FIRST_ROWS or size > 2**22:
            break
    return first


def _number(value: Any, column: str | int, setting: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RowError(f'"{column}", which {setting} names, is missing or is not a number.')


def record_readers(
    spec: DataSpec, uploads: Uploads, without: Container[str | None] = ()
) -> list[RecordReader]:
    """Return a reader for each training dataset, and then one for the held-out dataset if there is one."""
    training = len(spec.training_datasets())
    return [
        RecordReader(find_source(dataset, uploads), dataset, spec, held_out=index >= training)
        for index, dataset in enumerate(spec.all_datasets())
        if dataset.id not in without
    ]
