"""Giving each conversation of a dataset the pictures that its row holds or names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.picture_columns import has_picture_column, take_pictures
from loraworks.data.records.pictures import MARKER, PictureReader, with_pictures
from loraworks.data.records.questions import quoted
from loraworks.data.records.record import Record
from loraworks.data.records.unused_fields import UnusedField

_MARKER_IS_TEXT = (
    f"a user's turn has {MARKER}, which is read as text because no column lists pictures. If it stands for "
    'a picture, add the column "images".'
)


class RowPictures:
    """`column` is the setting `columns.images`. Without it, columns of pictures are found by their cells."""

    def __init__(self, column: str | int | None, ignored: Sequence[str], reader: PictureReader) -> None:
        self.column, self._ignored, self._reader = column, ignored, reader
        self.finds_columns = True  # if not, only `column` is read
        self._expects_markers = column is not None

    def look_at(self, fields: dict[str, Any]) -> None:
        """Learn from one of the first rows whether the dataset has a column of pictures."""
        self._expects_markers |= self.finds_columns and has_picture_column(fields)

    def added_to(
        self, record: Record, named: list[Any], unused: list[UnusedField], notes: list[str], table: str
    ) -> Record:
        """Read the pictures of a conversation's parts, and those `named` by `column` or in unused columns."""
        if record.messages is None:
            if named:
                raise RowError("it has pictures, which need a prompt and an answer. Name those in columns.")
            return record
        found = take_pictures(unused) if unused and self.finds_columns and self.column is None else {}
        listed = [*named, *(picture for pictures in found.values() for picture in pictures)]
        try:
            record = with_pictures(
                record, partial(self._reader.read, table=table), listed, self._expects_markers
            )
        except RowError as error:
            if not found:
                raise
            ignored = ", ".join(map(quoted, [*self._ignored, *found]))
            raise RowError(f"{error} To use no pictures, set ignore_columns=[{ignored}].") from None
        if any(turn["role"] == "user" and MARKER in turn["content"] for turn in record.messages or ()):
            notes.append(_MARKER_IS_TEXT)
        return record
