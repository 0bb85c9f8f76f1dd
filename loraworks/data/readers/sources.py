"""Where a dataset's rows come from: a file, a folder, a saved dataset or the hub."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from loraworks.data import limits
from loraworks.data.readers.arrow import dataset_rows, is_saved_dataset, open_hub, open_saved
from loraworks.data.readers.folders import choose_files, possible_metadata, unless_metadata
from loraworks.data.readers.formats import damage_reported, read_file
from loraworks.data.readers.rows import ReadOptions, Row, RowStats
from loraworks.errors import DataError, SpecError
from loraworks.spec import Dataset
from loraworks.spec.paths import HUB_ID, HUB_SHORTHANDS, exists

# Maps an upload's id, or a path on another machine, to a pair: the local file that holds the data, and the
# name that the user knows it by.
Uploads = Mapping[str, tuple[str, str]]


@dataclass(frozen=True)
class FileSource:
    name: str
    path: Path
    is_upload: bool = False  # if so, the files beside it are not its own

    def names(self) -> list[str]:
        """List a folder's files by relative path, stopping soon after the limit on their number."""
        names: list[str] = []
        for parent, folders, files in os.walk(self.path, followlinks=True):
            folders[:] = [folder for folder in folders if not folder.startswith(".")]
            paths = [Path(parent, file) for file in files]
            names += [path.relative_to(self.path).as_posix() for path in paths if path.is_file()]
            if len(names) > limits.FILES + limits.PICTURE_FILES:
                break
        return names

    def _files(self, stats: RowStats) -> list[tuple[Path, str]]:
        if not self.path.is_dir():
            return [(self.path, self.name)]
        return [(self.path / n, f"{self.name}/{n}") for n in choose_files(self.name, self.names(), stats)]

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        files = self._files(options.stats)
        metadata = possible_metadata([name for _, name in files])
        for path, name in files:
            rows = read_file(path, name, options)
            yield from unless_metadata(rows, options) if name in metadata else rows

    def size(self) -> int:
        return sum(path.stat().st_size for path, _ in self._files(RowStats()))

    def digest(self) -> str:
        files = self._files(RowStats())
        return _digest([path for path, _ in files], [name.removeprefix(self.name) for _, name in files])


@dataclass(frozen=True)
class LibrarySource:
    """A dataset that the `datasets` library opens: on the hub, or written by `save_to_disk`."""

    name: str
    location: str
    saved: bool
    config: str | None
    split: str | None
    revision: str | None = None

    @property
    def on_hub(self) -> bool:
        return not Path(self.location).is_absolute()

    @cached_property
    def _dataset(self) -> Any:
        with damage_reported(self.name):
            if self.saved:
                return open_saved(Path(self.location), self.split)
            return open_hub(self.location, self.config, self.split, self.revision)

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        with damage_reported(self.name):
            yield from dataset_rows(self.name, self._dataset)

    def digest(self) -> str:
        # A split such as "train[:100]" is a slice of the same files.
        return _digest([Path(entry["filename"]) for entry in self._dataset.cache_files], [self.split or ""])


Source = FileSource | LibrarySource


def find_source(dataset: Dataset, uploads: Uploads) -> Source:
    source = _find_source(dataset, uploads)
    if dataset.revision and not (isinstance(source, LibrarySource) and source.on_hub):
        raise SpecError(
            f"dataset_revision applies to hub datasets, but {source.name} is a file or folder. Leave it out.",
            "dataset_revision",
        )
    return source


def _find_source(dataset: Dataset, uploads: Uploads) -> Source:
    if dataset.id:
        if dataset.id not in uploads:
            raise SpecError(
                f'The dataset id "{dataset.id}" names an upload, which only the service has. '
                "Use dataset_path.",
                "dataset_id",
            )
        stored, name = uploads[dataset.id]
        return _file_source(dataset, Path(stored), name, is_upload=True)
    given = str(dataset.path or dataset.name)
    here = uploads[given][0] if given in uploads else given
    path = Path(os.path.expanduser(here)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
    if not exists(path):
        if given in HUB_SHORTHANDS:
            location, config = HUB_SHORTHANDS[given]
            return LibrarySource(
                given, location, False, dataset.config or config, dataset.split, dataset.revision
            )
        # A name with no owner, such as "json", would be one of the library's file loaders.
        if dataset.name and "/" in given and HUB_ID.fullmatch(given):
            return LibrarySource(given, given, False, dataset.config, dataset.split, dataset.revision)
        if dataset.name:
            raise SpecError(
                f'"{given}" is not a hub dataset\'s name. Write it as owner/name.', "dataset_name"
            )
        hint = " For a hub dataset, set dataset_name." if HUB_ID.fullmatch(given) and not path.suffix else ""
        raise DataError(f"The dataset {given} does not exist. Check the path.{hint}", "dataset_path")
    if path.is_dir() and is_saved_dataset(path) and not dataset.config:
        return LibrarySource(path.name, str(path), True, None, dataset.split)
    if path.is_dir() and dataset.name:
        return LibrarySource(path.name, str(path), False, dataset.config, dataset.split)
    return _file_source(dataset, path, path.name, is_upload=given in uploads)


def _file_source(dataset: Dataset, path: Path, name: str, is_upload: bool) -> FileSource:
    if dataset.config or dataset.split:
        param = "dataset_config" if dataset.config else "dataset_split"
        raise SpecError(
            f"{param} applies to hub datasets, but {name} is a file or folder. Leave it out.", param
        )
    if not (path.is_file() or path.is_dir()):
        raise DataError(f"{name} is neither a file nor a folder. Save the data to a file first.")
    return FileSource(name, path, is_upload)


def _digest(paths: list[Path], labels: list[str]) -> str:
    total = hashlib.sha256("\0".join(labels).encode(errors="replace"))
    for path in paths:
        with damage_reported(path.name), path.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()
