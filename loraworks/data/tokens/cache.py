"""A dataset's token sequences on disk, written once and memory-mapped.

An entry is a folder: `ids.bin` (uint32), `trained.bin` (one byte a token), `index.bin` (a row of
`INDEX` for each sequence), `extras.bin` (JSON, for those that have any), `pictures.bin` (the files of
the pictures, each once) and `summary.json`.
FORMAT is part of its name, so an entry of another version is never read, only made again.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from loraworks.data.records.record import PictureFile
from loraworks.data.tokens.pictures import Layout, Picture, in_order
from loraworks.data.tokens.sequences import TokenSequence
from loraworks.errors import writing_to
from loraworks.formats.outputs import remove
from loraworks.formats.token_cache import FORMAT, UNUSED_DAYS

INDEX = np.dtype(
    [
        ("start", "<u8"),
        ("length", "<u4"),
        ("trained", "<u4"),
        ("row", "<u4"),
        ("key", "<u8"),  # equal for duplicates
        ("difficulty", "<f4"),
        ("truncated", "?"),
        ("extras_end", "<u8"),
        ("patches", "<u4"),  # of its pictures
    ]
)
_PICTURE_TOKEN = 2**32 - 1  # in `ids.bin`. The `pictures` of its extras say whose tokens those are.


class Tokens:
    def __init__(self, folder: Path) -> None:
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_bytes())
        self.index = np.memmap(folder / "index.bin", INDEX, "r", shape=self.summary["sequences"])
        self._ids = np.memmap(folder / "ids.bin", "<u4", "r", shape=self.summary["tokens"])
        self._trained = np.memmap(folder / "trained.bin", "?", "r", shape=self.summary["tokens"])
        self._extras, self._pictures = (
            np.memmap(folder / f"{name}.bin", "u1", "r", shape=size) if size else np.empty(0, "u1")
            for name, size in (
                ("extras", self.summary["extras"]),
                ("pictures", self.summary["picture_bytes"]),
            )
        )

    def __len__(self) -> int:
        return len(self.index)

    def read(
        self, number: int, process: Callable[[PictureFile], dict[str, Any]]
    ) -> tuple[np.ndarray, np.ndarray, dict[str, Any], list[Picture]]:
        """Return a sequence's ids, the mask of its trained tokens, its extras and its pictures."""
        start = int(self.index["start"][number])
        end = start + int(self.index["length"][number])
        ends = self.index["extras_end"]
        extras = json.loads(self._extras[ends[number - 1] if number else 0 : ends[number]].tobytes() or b"{}")
        ids, trained = np.array(self._ids[start:end], np.int64), np.array(self._trained[start:end])
        pictures = [
            Picture(PictureFile(name, digest, partial(bytes, self._pictures[a:b])), Layout(*layout), process)
            for name, digest, a, b, layout in extras.pop("pictures", ())
        ]
        if pictures:
            ids[ids == _PICTURE_TOKEN] = np.concatenate([picture.ids() for picture in pictures])
        return ids, trained, extras, pictures


def cached(
    root: Path,
    key: str,
    sequences: Callable[[], Iterable[TokenSequence]],
    summary: Callable[[], dict[str, Any]],
    is_current: Callable[[dict[str, Any]], bool],
) -> tuple[Tokens, bool]:
    """Return the cache entry for `key`, and whether it existed already.

    An entry that is missing, or whose summary `is_current` refuses, is written from `sequences()`, and then
    from `summary()`.
    """
    entry = root / f"v{FORMAT}-{key}"
    with suppress(OSError, ValueError, KeyError):
        os.utime(entry)
        if is_current((found := Tokens(entry)).summary):
            return found, True
    with writing_to(root):
        shutil.rmtree(entry, ignore_errors=True)  # damaged or outdated, if it is there at all
        root.mkdir(parents=True, exist_ok=True)
        forget_unused(root)
        with tempfile.TemporaryDirectory(dir=root, prefix="partial-") as scratch:
            folder = Path(scratch, "entry")
            folder.mkdir()
            sizes = _write(folder, sequences())
            (folder / "summary.json").write_text(json.dumps(summary() | sizes))
            with suppress(OSError):  # another job may have published the same entry meanwhile
                folder.rename(entry)
    return Tokens(entry), False


def _write(folder: Path, sequences: Iterable[TokenSequence]) -> dict[str, Any]:
    rows: list[tuple[Any, ...]] = []
    places: dict[str, tuple[int, int]] = {}  # of each picture in `pictures.bin`, by its digest
    count = tokens = extras_end = 0
    with (
        (folder / "ids.bin").open("wb", 2**20) as ids,
        (folder / "trained.bin").open("wb", 2**20) as trained,
        (folder / "index.bin").open("wb") as index,
        (folder / "extras.bin").open("wb", 2**20) as extras,
        (folder / "pictures.bin").open("wb") as files,
    ):
        for sequence in sequences:
            record, length = sequence.record, len(sequence.ids)
            mask, patches = sequence.mask(), 0
            if sequence.pictures:
                shown = in_order(np.array(sequence.ids), sequence.pictures)
                patches = sum(picture.layout.patches for picture in shown)
                listed = [_stored(picture, files, places) for picture in shown]
                sequence = sequence._replace(
                    ids=[_PICTURE_TOKEN if each < 0 else each for each in sequence.ids],
                    extras={**sequence.extras, "pictures": listed},
                )
            ids.write(array("I", sequence.ids))
            trained.write(mask)
            key = (record.key + sequence.block) % 2**64
            if sequence.extras:  # a row that is kept for a grader may have dates and decimals
                extras_end += extras.write(json.dumps(sequence.extras, default=str).encode())
            about = record.row, key, record.difficulty, sequence.truncated, extras_end, patches
            rows.append((tokens, length, mask.count(1, 1), *about))
            count, tokens = count + 1, tokens + length
            if len(rows) == 4096:
                index.write(np.array(rows, INDEX).tobytes())
                rows.clear()
        index.write(np.array(rows, INDEX).tobytes())
        sizes = {"sequences": count, "tokens": tokens, "extras": extras_end, "picture_bytes": files.tell()}
    return sizes | {"picture_digest": hashlib.sha256("".join(places).encode()).hexdigest()}


def _stored(picture: Picture, files: IO[bytes], places: dict[str, tuple[int, int]]) -> list[Any]:
    """Write a picture unless it has been written, and return what a sequence's extras say of it."""
    file, start = picture.file, files.tell()
    if file.digest not in places:
        places[file.digest] = start, start + files.write(file.read())
    return [file.name, file.digest, *places[file.digest], picture.layout]


def forget_unused(root: Path) -> None:
    """Delete the entries that have long been unused. A running job keeps its mapping of a deleted one."""
    for entry in root.iterdir():
        days = 1 if entry.name.startswith("partial-") else UNUSED_DAYS
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > days * 86_400:
                remove(entry)
