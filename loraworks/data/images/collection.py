"""Uniform access to the files of a folder or a zip. Nothing is unpacked to disk."""

import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

from loraworks.data import limits
from loraworks.data.readers.folders import check_file_count
from loraworks.data.readers.formats import check_members, damage_reported
from loraworks.data.readers.picture_files import composed, member_name
from loraworks.data.readers.rows import RowError, check_unpacked
from loraworks.data.readers.sources import FileSource, Source
from loraworks.errors import DataError
from loraworks.system.sizes import format_size

_UNSUPPORTED = (".avif", ".bmp", ".gif", ".heic", ".heif", ".jxl", ".psd", ".tif", ".tiff")
_TABLE = re.compile(r"(?<!metadata)\.(jsonl|csv|tsv|parquet|xlsx)$|^xl/workbook", re.IGNORECASE)
_CLASS_FOLDER = re.compile(
    r"(^|/)((regs?|regulari[sz]ation)([_ -]?(images|imgs?|data))?|class[_ -]?(images|data))/", re.IGNORECASE
)
_KOHYA_IMAGES = re.compile(r"((?:[^/]+/)?)img/\d+_")
_SYSTEM_FILES = re.compile(r"(^|/)(\.|__MACOSX/|(thumbs\.db|desktop\.ini)$)", re.IGNORECASE)

_Opener = Callable[[], IO[bytes]]


class ImageCollection:
    """The files of an image dataset. `names` are sorted relative paths, without hidden and system files."""

    def __init__(self, source: Source, encoding: str | None = None) -> None:
        self.name = source.name
        path = source.path if isinstance(source, FileSource) else None
        if isinstance(source, FileSource) and source.path.is_dir():
            self.folder = source.name
            found: dict[str, _Opener] = {n: partial(_opened, source.path / n) for n in source.names()}
        elif path and zipfile.is_zipfile(path):
            self.folder, found = "", self._members(path, encoding)
        else:
            raise DataError(
                f"{self.name} is not a folder or a complete zip file. Stable Diffusion trains on a folder or "
                "a zip of images. If it is a zip, pack it again."
            )
        check_file_count(self.name, len(found))
        self._openers = {
            composed(name): each for name, each in found.items() if not _SYSTEM_FILES.search(composed(name))
        }
        self.names = sorted(self._openers)
        self.images = [name for name in self.names if name.lower().endswith(limits.PICTURE_SUFFIXES)]
        self.unsupported = [name for name in self.names if name.lower().endswith(_UNSUPPORTED)]
        self.other_tables = [name for name in self.names if _TABLE.search(name)]
        # A kohya project keeps class images in `reg/`, and its samples in `model/`, beside those in `img/`.
        class_files = {name for name in self.names if _CLASS_FOLDER.search(name)}
        self.class_files = class_files if {*self.images} - class_files else set()
        projects = {match[1] for name in self.images if (match := _KOHYA_IMAGES.match(name))}
        outputs = tuple(f"{project}{folder}/" for project in projects for folder in ("model", "log"))
        self.images = [name for name in self.images if not name.startswith(outputs)]

    def is_image_dataset(self) -> bool:
        """Say whether at least a third of the files are images, and no table but their captions is there."""
        images = len(self.images) + len(self.unsupported)
        return images * 3 >= len(self.names) > 0 and not self.other_tables

    def _members(self, path: Path, encoding: str | None) -> dict[str, _Opener]:
        with damage_reported(self.name):
            archive = zipfile.ZipFile(path)
        members = {member_name(info, encoding): info for info in archive.infolist()}
        members = {name: info for name, info in members.items() if not name.endswith("/")}
        check_members(self.name, members)
        check_unpacked(self.name, sum(info.file_size for info in members.values()), path.stat().st_size)
        return {name: partial(archive.open, info) for name, info in members.items()}

    def place(self, name: str) -> str:
        return f"{self.name}/{name}"

    def read(self, name: str) -> bytes:
        with damage_reported(self.place(name)), self._openers[name]() as stream:
            content = stream.read(limits.IMAGE_BYTES + 1)
        if len(content) > limits.IMAGE_BYTES:
            raise RowError(f"it is larger than the limit of {format_size(limits.IMAGE_BYTES)}.")
        return content


def _opened(path: Path) -> IO[bytes]:
    return path.open("rb")
