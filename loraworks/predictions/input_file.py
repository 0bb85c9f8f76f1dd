"""Reading a file to predict on. This module imports no torch, so that the API can refuse a bad file."""

import codecs
from collections.abc import Callable, Iterator

from loraworks.data.readers.picture_files import PictureFiles
from loraworks.data.readers.rows import ReadOptions, Row, RowError, RowStats
from loraworks.data.readers.sources import Source
from loraworks.data.records.columns import computed_column, find_column
from loraworks.data.records.detection import listed_columns, matches_by_shape
from loraworks.data.records.pictures import PictureReader
from loraworks.data.records.reader import take_first_rows
from loraworks.data.records.record import Message, Record, content_key
from loraworks.data.records.row_converter import RowConverter
from loraworks.data.records.shapes import sentence_pair
from loraworks.data.records.shapes.shape import SkipRow
from loraworks.errors import DataError, encodable
from loraworks.predictions.shapes import input_columns, input_shapes, reads_answers, reads_conversations
from loraworks.predictions.trained_run import TrainedRun
from loraworks.spec import DataSpec
from loraworks.spec.prediction import PredictionOptions

_ROWS_BETWEEN_CHECKS = 1000


class InputFile:
    """A file whose rows can be read any number of times. No row is left out for being invalid."""

    def __init__(
        self,
        source: Source,
        run: TrainedRun,
        options: PredictionOptions,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Read the first rows, and raise if they lack the column that the model reads."""
        self.source, self.stats, self._run, self._options = source, RowStats(), run, options
        self._check_stop = check_stop
        # How to write a table so that the program that saved this file opens it. Excel takes its separator
        # from the user's region, and reads a table as UTF-8 only if it has a byte-order mark.
        self.csv_separator, self.needs_bom = ",", source.name.lower().endswith(".xlsx")
        spec = DataSpec(
            dataset_path=source.name[:1024],
            heads=run.head_settings,
            ignore_columns=run.inputs.ignore_columns,
            roles=run.inputs.roles,
            system_prompt=run.system_prompt if run.chat else None,
        )
        self._shapes = input_shapes(run)
        labels = [head.column for head in spec.heads if isinstance(head.column, str)]
        pictures = PictureReader(PictureFiles(source, options.encoding))
        columns = input_columns(run, options.columns)
        self._converter = RowConverter(spec, columns, labels, [], self._shapes, pictures)
        self._converter.pictures.finds_columns = run.reads_pictures  # to any other model, they are only cells
        if not (first_rows := take_first_rows(iter(self))):
            raise DataError(f"{source.name} is empty: it has no rows. Check that it was saved whole.")
        try:
            self._converter.find_usual_shape(first_rows)
        except DataError as error:
            names = next(tuple(row.fields) for row in first_rows if isinstance(row.fields, dict))
            raise self._missing_column(names) or error from None
        usual = self._converter.usual
        self.read_as = usual.description if usual else None

    def __iter__(self) -> Iterator[Row]:
        converter = self._converter
        options = ReadOptions(
            self.stats,
            converter.header_strength,
            converter.by_position,
            self._options.encoding,
            keeps_all=True,
            on_delimited=self._remember_dialect,
        )
        for count, row in enumerate(converter.flattened(self.source.rows(options)), 1):
            if count % _ROWS_BETWEEN_CHECKS == 0:
                self._check_stop()
            yield row

    def record(self, row: Row) -> Record:
        """Return what the model reads of a row. Raises `RowError`."""
        if isinstance(row.fields, RowError):
            raise row.fields
        try:
            record = self._converter.convert(row.fields, row.file).record
            content_key(record)
        except SkipRow:
            raise RowError("the text is empty.") from None
        except DataError as error:
            raise RowError(error.message) from None
        except UnicodeEncodeError:
            raise RowError(
                "it has bytes that are not valid text. Save it as UTF-8, or set encoding."
            ) from None
        return record

    def lacks_pictures(self) -> bool:
        """Say whether the model reads pictures, and the first rows are valid but have none."""
        if not self._run.reads_pictures:
            return False
        records = map(self.record, take_first_rows(iter(self)))
        try:
            return not any("pictures" in turn for record in records for turn in record.messages or ())
        except RowError:
            return False

    def _remember_dialect(self, separator: str, encoding: str) -> None:
        self.csv_separator = "," if separator == "\t" else separator
        self.needs_bom = codecs.lookup(encoding).name not in ("utf-8", "ascii")

    def _missing_column(self, names: tuple[str, ...]) -> DataError | None:
        given, found = self._converter.given, listed_columns(names)
        for part, wanted in given.items():
            if not (find_column(wanted, names) or computed_column(wanted, names)):
                cause = "the request has" if self._options.columns else "the run was trained with"
                return DataError(
                    encodable(
                        f"{self.source.name} lacks a column: {cause} "
                        f'columns.{part}="{str(wanted)[:200]}", but {found}. Name the right one with '
                        f"columns.{part}=NAME."
                    ),
                    f"columns.{part}",
                )
        if given or matches_by_shape(names, given, bool(self._run.heads), self._shapes):
            return None
        if reads_answers(self._run):
            needed = 'a "messages" column, or "prompt" and "completion",'
            setting = "columns.messages=NAME, or columns.prompt=NAME and columns.completion=NAME"
        elif reads_conversations(self._run):
            needed, setting = (
                'a "prompt" or a "messages" column',
                "columns.prompt=NAME or columns.messages=NAME",
            )
        elif all(shape.name == sentence_pair.SHAPE.name for shape in self._shapes):
            needed, setting = (
                'the columns "text" and "text_pair"',
                "columns.text=NAME and columns.text_pair=NAME",
            )
        else:
            needed, setting = 'a "text" column', "columns.text=NAME"
        return DataError(
            encodable(
                f"{self.source.name} needs {needed} for the model to read, but {found}. Set {setting}. If "
                "the table has no header, give a position from 1 in place of the name."
            ),
            "columns",
        )


def prompt_of(record: Record) -> list[Message]:
    """Return the turns that a generated answer follows."""
    return record.prompt_turns() if record.text is None else [{"role": "user", "content": record.text}]
