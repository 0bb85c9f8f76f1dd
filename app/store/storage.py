"""The files that the API and the workers share: a folder or an S3 bucket, through fsspec.

A location is a path below the storage's root, with slashes. A file appears there whole or not at all.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import fsspec

from app.settings import Settings
from loraworks.errors import LoraworksError, StorageError, UnavailableError, writing_to
from loraworks.system.sizes import MIB

_CHUNK_BYTES = 4 * MIB
# Callers try again themselves, or pass a 503 on, so the libraries should give up soon.
_S3_TIMEOUTS = {"connect_timeout": 3, "read_timeout": 20, "retries": {"max_attempts": 1}}


@dataclass(frozen=True)
class UnfinishedUpload:
    """A multipart upload to S3 that is under way, or whose process was killed."""

    location: str
    id: str
    started_at: float  # 0 if the server does not say


class Storage:
    def __init__(self, settings: Settings) -> None:
        url = settings.storage_url or str(settings.home)
        self.folder = None if url.startswith("s3://") else Path(url)
        self._files: Any
        if self.folder:
            self._files, self._root = fsspec.filesystem("file"), self.folder.as_posix()
            return
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query))
        self._files = fsspec.filesystem(
            "s3",
            endpoint_url=options.get("endpoint_url"),
            client_kwargs={"region_name": options.get("region")},
            config_kwargs=_S3_TIMEOUTS,
            use_listings_cache=False,
        )
        self._files.retries = 2
        self._root = f"{parts.netloc}{parts.path}".rstrip("/")

    def display_path(self, location: str) -> str:
        """Return the full path or S3 URL of a location, to show to people."""
        return self._full_path(location) if self.folder else f"s3://{self._full_path(location)}"

    def missing(self, what: str, location: str) -> StorageError:
        """Make the error for a file that the database refers to, but that this storage lacks."""
        return StorageError(
            f"{what} is not in {self.display_path(location)}. The API and every worker need the same "
            "LORAWORKS_STORAGE_URL."
        )

    def sizes(self, location: str) -> dict[str, int]:
        """Return the size of each file below a location, by its path from there."""
        start = f"{self._full_path(location)}/"
        with self._translated_errors():
            found = self._files.find(start, detail=True)
        # Some S3 servers list a folder that has been emptied as if it were a file.
        files = (path for path in sorted(found) if path.startswith(start) and not path.endswith("/"))
        return {path.removeprefix(start): found[path]["size"] for path in files if "/.partial-" not in path}

    def folders(self, location: str) -> set[str]:
        """Return the names directly below a location."""
        with self._translated_errors(), suppress(FileNotFoundError):
            return {
                path.rpartition("/")[2] for path in self._files.ls(self._full_path(location), detail=False)
            } - {""}
        return set()

    def size(self, location: str) -> int | None:
        """Return a file's size, or None if there is no such file."""
        with self._translated_errors(), suppress(FileNotFoundError):
            return int(self._files.size(self._full_path(location)))
        return None

    def read_chunks(self, location: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield a range of a file's bytes. A missing file yields nothing."""
        end = min(self.size(location) or 0, 2**62 if end is None else end)
        for offset in range(start, end, _CHUNK_BYTES):
            with self._translated_errors():
                try:
                    chunk = self._files.cat_file(
                        self._full_path(location), start=offset, end=min(offset + _CHUNK_BYTES, end)
                    )
                except FileNotFoundError:
                    return
            yield chunk

    def put(self, source: Path, location: str, may_change: bool = False) -> None:
        """Store a file.

        A storage folder may keep a hard link instead of a copy, unless the source `may_change`.
        """
        with self._translated_errors():
            if self.folder:
                try:
                    link_or_copy(source, self.folder / location, link=not may_change)
                except FileExistsError as error:  # what `mkdir` raises if the folder is deleted meanwhile
                    raise FileNotFoundError(location) from error
            else:
                try:
                    self._files.put_file(str(source), self._full_path(location))
                except FileNotFoundError as error:
                    raise UnavailableError("The storage's bucket does not exist. Create it.") from error

    def get(self, location: str, target: Path) -> None:
        """Fetch a file, or raise `FileNotFoundError`.

        The target may be a hard link, so it must not be changed.
        """
        with writing_to(target.parent):
            target.parent.mkdir(parents=True, exist_ok=True)
            if self.folder:
                link_or_copy(self.folder / location, target)
                return
        with self._translated_errors(), writing_to(target.parent):
            self._files.get_file(self._full_path(location), str(target))

    def remove(self, location: str) -> None:
        """Delete a file, or everything below a location. Another process may be deleting it too."""
        with self._translated_errors(), suppress(FileNotFoundError):
            if self.folder:
                _remove_from_disk(self.folder / location)
            else:  # by name, since `rm` would read a * or a [ in one as a pattern
                for path in self._files.find(self._full_path(location)):
                    with suppress(FileNotFoundError):
                        self._files.rm_file(path)

    def unfinished_uploads(self, location: str) -> list[UnfinishedUpload]:
        """List S3's multipart uploads at or below a location. Their parts are billed until aborted."""
        if self.folder:
            return []
        bucket, _, prefix = self._full_path(location).partition("/")
        with self._translated_errors():
            try:
                listed = self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            except PermissionError:  # then a lifecycle rule has to abort them, as docs/limits.md says
                return []
        return [
            UnfinishedUpload(
                location + each["Key"].removeprefix(prefix),
                each["UploadId"],
                each["Initiated"].timestamp() if "Initiated" in each else 0,
            )
            for each in listed.get("Uploads", ())
        ]

    def abort(self, upload: UnfinishedUpload) -> None:
        bucket, _, key = self._full_path(upload.location).partition("/")
        with self._translated_errors(), suppress(FileNotFoundError, PermissionError):
            self._files.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload.id)

    def _full_path(self, location: str) -> str:
        return f"{self._root}/{location}"

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            with writing_to(self.folder) if self.folder else nullcontext():
                yield
        except (LoraworksError, FileNotFoundError):
            raise
        except Exception as error:  # s3fs lets the errors of several libraries through
            raise UnavailableError("The storage is not answering, or refuses. Try again shortly.") from error


def _remove_from_disk(path: Path) -> None:
    def go_on_if_harmless(
        _function: object, _path: str, raised: tuple[object, BaseException, object]
    ) -> None:
        # The folder is not empty if another process has just stored a file there. That one cleans up too.
        if not (isinstance(error := raised[1], OSError) and error.errno in (errno.ENOENT, errno.ENOTEMPTY)):
            raise error

    if path.is_dir():
        shutil.rmtree(path, onerror=go_on_if_harmless)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path, link: bool = True) -> None:
    """Make a hard link, which takes no time or space, or a copy where a link is not possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        with suppress(OSError):
            if link:
                os.link(source, partial)
        if not partial.exists():
            shutil.copyfile(source, partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
