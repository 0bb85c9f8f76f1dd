"""The picture files that a dataset's rows name. Nothing outside the dataset's folder or zip is read."""

import io
import os
import posixpath
import unicodedata
import zipfile
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from loraworks.data import limits
from loraworks.data.readers.rows import RowError
from loraworks.data.readers.sources import FileSource, Source
from loraworks.errors import first_line
from loraworks.system.encodings import detect_encoding
from loraworks.system.sizes import format_size

_UTF8_NAME = 0x800  # among a zip member's flags


class PictureFiles:
    """A path starts at the table that names it, or else at the top of the dataset.

    A table that is given alone, by its path, has the pictures in its own folder and below that.
    """

    def __init__(self, source: Source, encoding: str | None = None) -> None:
        self._name, self._encoding = source.name, encoding
        self._folder: Path | None = None
        self._archive: Path | None = None
        if isinstance(source, FileSource):
            if source.path.is_dir():
                self._folder = source.path.resolve()
            elif zipfile.is_zipfile(source.path) and not source.name.lower().endswith(".xlsx"):
                self._archive = source.path
            elif not source.is_upload:
                self._folder = source.path.parent.resolve()

    @property
    def are_outside_digest(self) -> bool:
        """Whether a picture can change while `Source.digest` stays the same."""
        return self._folder is not None

    @cached_property
    def _members(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        assert self._archive
        archive = zipfile.ZipFile(self._archive)
        named = ((member_name(info, self._encoding), info) for info in archive.infolist())
        return archive, {composed(name): info for name, info in named if not name.endswith("/")}

    def candidates(self, table: str, path: str) -> list[str]:
        """Return what a path may name, from the dataset's top. `table` is the `file` of its row."""
        if not (self._folder or self._archive):
            raise RowError(
                f'it names the picture "{path[:200]}", but {self._name} came without its pictures. Send a '
                "zip of the table and the pictures, or write each picture as a data URL."
            )
        path = path.replace("\\", "/").removeprefix("file://")
        if self._folder and path.startswith("/") and "\0" not in path:
            path = os.path.relpath(os.path.realpath(posixpath.dirname(path)), self._folder) + (
                f"/{posixpath.basename(path)}"
            )
        beside = posixpath.dirname(table.removeprefix(self._name).lstrip("/"))
        names = dict.fromkeys(posixpath.normpath(posixpath.join(start, path)) for start in (beside, ""))
        if not (inside := [name for name in names if name.split("/")[0] not in ("", "..")]):
            raise _outside(path)
        return inside

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> Path | zipfile.ZipInfo | None:
        if not self._folder:
            return self._members[1].get(composed(name)) if self._archive else None
        for form in ("NFC", "NFD"):
            path = self._folder / unicodedata.normalize(form, name)
            if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that the system rejects)
                return path
        return None

    def read(self, name: str) -> bytes:
        """Return the content of one of `candidates`."""
        try:
            with self._open(name) as stream:
                content = stream.read(limits.IMAGE_BYTES + 1)
        except (RowError, MemoryError):
            raise
        except Exception as error:
            raise RowError(f'the picture "{name}" cannot be read ({first_line(error)}).') from None
        if len(content) > limits.IMAGE_BYTES:
            raise RowError(
                f'the picture "{name}" is larger than the limit of {format_size(limits.IMAGE_BYTES)}.'
            )
        return content

    def _open(self, name: str) -> IO[bytes]:
        if (found := self._find(name)) is None:
            place = self._name if self._archive else "the dataset's folder"
            raise RowError(
                f'the picture "{name[:200]}" is missing from {place}. Add it, or correct its path, '
                "which starts at the table's folder."
            )
        if isinstance(found, zipfile.ZipInfo):
            return self._members[0].open(found)
        if not found.resolve().is_relative_to(self._folder or ""):  # through a symbolic link
            raise _outside(name)
        return found.open("rb")


def _outside(path: str) -> RowError:
    return RowError(
        f'the picture "{path[:200]}" is outside the dataset. Copy it into the dataset\'s folder or zip, and '
        "give its path from there."
    )


def member_name(info: zipfile.ZipInfo, encoding: str | None) -> str:
    """Decode a zip member's name, which macOS stores as unmarked UTF-8 and Windows in its code page."""
    name = info.filename
    if not (info.flag_bits & _UTF8_NAME or name.isascii()):
        stored, code_page = name.encode("cp437"), encoding or "cp437"
        name = stored.decode(detect_encoding(io.BytesIO(stored), code_page) or code_page, "replace")
    return name.replace("\\", "/")


def composed(name: str) -> str:
    """Return a path in Unicode's composed form, since macOS stores an accent as a separate character."""
    return unicodedata.normalize("NFC", str(PurePosixPath(name))).encode(errors="backslashreplace").decode()
