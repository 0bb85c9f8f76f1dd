"""Finding each image's caption and its number of repeats."""

import io
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from loraworks.data import limits
from loraworks.data.images.collection import ImageCollection
from loraworks.data.readers.decoding import encoding_of, open_text
from loraworks.data.readers.delimited import read_delimited
from loraworks.data.readers.json_files import read_json
from loraworks.data.readers.rows import File, ReadOptions, Row, RowError, RowStats
from loraworks.errors import DataError
from loraworks.spec import ImageSpec

_TABLES = {"metadata.jsonl": read_json, "metadata.csv": read_delimited}
_FILE_COLUMNS = ("file_name", "filename", "file", "image")
_CAPTION_COLUMNS = ("text", "caption", "prompt")
# kohya's scripts repeat the images in `10_name` ten times. Four digits are more likely a year.
_REPEATED = re.compile(r"(\d{1,3})_(.*)", re.ASCII | re.DOTALL)


def folder_repeats(collection: ImageCollection, name: str) -> tuple[int, str]:
    """Return the repeat count and the remaining text in the name of the nearest folder like `10_name`."""
    for folder in reversed([collection.folder, *PurePosixPath(name).parts[:-1]]):
        if found := _REPEATED.fullmatch(folder):
            return int(found[1]), found[2]
    return 1, ""


def _lookup_key(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/"))).casefold()


class Captions:
    """The captions of a collection. `used` has the files that they come from, and `errors` the bad rows."""

    def __init__(self, collection: ImageCollection, spec: ImageSpec, stats: RowStats) -> None:
        self._collection, self._spec, self._stats = collection, spec, stats
        column = spec.columns and spec.columns.text
        self._columns = (str(column).casefold(),) if column else _CAPTION_COLUMNS
        self._options = ReadOptions(stats, self._is_header, encoding=spec.encoding)
        self._names = {_lookup_key(name): name for name in collection.names}
        self._caption_files = {name: file for name in collection.images if (file := self._file_beside(name))}
        tables = [name for name in collection.names if posixpath.basename(name).lower() in _TABLES]
        if column and not tables:
            raise DataError(
                f"columns.text is set, but {collection.name} has no {' or '.join(_TABLES)}. Leave it out.",
                "columns.text",
            )
        self._from_tables: dict[str, str] = {}
        self.errors: list[str] = []
        for table in tables:
            for row in self._rows(table):
                try:
                    self._add_row(row, posixpath.dirname(table))
                except RowError as error:
                    self.errors.append(f"{row.place}: {error}")
        self.used = {*tables, *self._caption_files.values()}
        self._has_captions = bool(self.used - collection.class_files)

    def of(self, name: str) -> str:
        """Return an image's caption, with the trigger word. docs/images.md lists where it is looked for."""
        spec, file = self._spec, self._caption_files.get(name)
        caption = self._from_tables.get(name) or (file and self._text(file)) or spec.instance_prompt
        if not caption and not self._has_captions:  # among captioned images, one with none is an oversight
            caption = folder_repeats(self._collection, name)[1].strip() or spec.trigger_word
        if not caption and not self._has_captions and self._collection.other_tables:
            raise RowError(
                f"it has no caption. To take it from {self._collection.other_tables[0]}, save that as "
                "metadata.csv, with the columns file_name and text. Or set instance_prompt."
            )
        if not caption:
            raise RowError(
                f"it has no caption. Write one in {PurePosixPath(name).stem}.txt beside it, or set "
                "instance_prompt."
            )
        word = spec.trigger_word
        if word and not re.search(rf"(?<!\w){re.escape(word)}(?!\w)", caption, re.IGNORECASE):
            return f"{word}, {caption}"
        return caption

    def of_class_image(self, name: str) -> str:
        """Return the caption of a class image: its own, or else the text in its folder's name."""
        file = self._caption_files.get(name)
        own = self._from_tables.get(name) or (file and self._text(file))
        if caption := own or folder_repeats(self._collection, name)[1].strip():
            return caption
        raise RowError("it is a class image with no caption. Set class_prompt, such as a photo of a dog.")

    def _file_beside(self, name: str) -> str | None:
        stems = posixpath.splitext(name)[0], name
        wanted = [stem + suffix for suffix in (".txt", ".caption") for stem in stems]
        return next(filter(None, (self._names.get(_lookup_key(each)) for each in wanted)), None)

    def _file(self, name: str) -> tuple[File, str]:
        file = File(self._collection.place(name), io.BytesIO(self._collection.read(name)))
        return file, encoding_of(file, self._options)

    def _text(self, name: str) -> str:
        with open_text(*self._file(name)) as text:
            return _checked(text.read(limits.CAPTION_CHARS + 1))

    def _is_header(self, cells: Sequence[str]) -> int:
        named = {cell.strip().casefold() for cell in cells}
        return sum(not named.isdisjoint(columns) for columns in (_FILE_COLUMNS, self._columns))

    def _rows(self, table: str) -> Iterator[Row]:
        try:
            return _TABLES[posixpath.basename(table).lower()](*self._file(table), self._options)
        except RowError as error:
            raise DataError(f"{self._collection.place(table)}: {error}") from None

    def _add_row(self, row: Row, folder: str) -> None:
        if isinstance(row.fields, RowError):
            raise row.fields
        fields = {key.strip().casefold(): value for key, value in row.fields.items()}
        file, caption = (
            next((fields[column] for column in columns if column in fields), RowError)
            for columns in (_FILE_COLUMNS, self._columns)
        )
        if not isinstance(file, str) or not isinstance(caption, str | None):
            raise RowError(
                f'it should have text under "file_name" and "{self._columns[0]}", and has '
                f"{', '.join(fields)[:200]}. For another column of captions, set columns.text."
            )
        if not (name := self._names.get(_lookup_key(posixpath.join(folder, file.strip())))):
            raise RowError(f'there is no file "{file[:200]}". Names are relative to the folder of this list.')
        if self._from_tables.setdefault(name, text := _checked(caption or "")) != text:
            raise RowError(f"{name} has another caption further up. Keep one.")


def _checked(caption: str) -> str:
    if len(caption) > limits.CAPTION_CHARS:
        raise RowError(f"its caption is longer than the limit of {limits.CAPTION_CHARS:,} characters.")
    if re.search("[\ud800-\udfff]", caption):
        raise RowError("its caption has bytes that are not valid text. Save it as UTF-8, or set encoding.")
    return " ".join(caption.replace("\x1a", "").split())
