"""A dataset's token sequences on disk, written once and memory-mapped.

An entry is a folder: `ids.bin` (uint32), `trained.bin` (one byte a token), `index.bin` (a row of
`INDEX` for each sequence), `extras.bin` (JSON, for those that have any) and `summary.json`.
FORMAT is part of its name, so an entry of another version is never read, only made again.
"""

import json
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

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
    ]
)


class Tokens:
    def __init__(self, folder: Path) -> None:
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_bytes())
        self.index = np.memmap(folder / "index.bin", INDEX, "r", shape=self.summary["sequences"])
        self._ids = np.memmap(folder / "ids.bin", "<u4", "r", shape=self.summary["tokens"])
        self._trained = np.memmap(folder / "trained.bin", "?", "r", shape=self.summary["tokens"])
        size = self.summary["extras"]
        self._extras = np.memmap(folder / "extras.bin", "u1", "r", shape=size) if size else np.empty(0, "u1")

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Return a sequence's ids, the mask of its trained tokens, and its extras."""
        start = int(self.index["start"][number])
        end = start + int(self.index["length"][number])
        ends = self.index["extras_end"]
        extras = self._extras[ends[number - 1] if number else 0 : ends[number]].tobytes()
        ids, trained = np.array(self._ids[start:end], np.int64), np.array(self._trained[start:end])
        return ids, trained, json.loads(extras or b"{}")


def cached(
    root: Path,
    key: str,
    sequences: Callable[[], Iterable[TokenSequence]],
    summary: Callable[[], dict[str, Any]],
) -> tuple[Tokens, bool]:
    """Return the cache entry for `key`, and whether it existed already.

    A missing entry is written from `sequences()`, and then from `summary()`.
    """
    entry = root / f"v{FORMAT}-{key}"
    with suppress(OSError, ValueError, KeyError):
        os.utime(entry)
        return Tokens(entry), True
    with writing_to(root):
        shutil.rmtree(entry, ignore_errors=True)  # damaged, if it is there at all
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


def _write(folder: Path, sequences: Iterable[TokenSequence]) -> dict[str, int]:
    rows: list[tuple[Any, ...]] = []
    count = tokens = extras_end = 0
    with (
        (folder / "ids.bin").open("wb", 2**20) as ids,
        (folder / "trained.bin").open("wb", 2**20) as trained,
        (folder / "index.bin").open("wb") as index,
        (folder / "extras.bin").open("wb", 2**20) as extras,
    ):
        for sequence in sequences:
            record, length = sequence.record, len(sequence.ids)
            mask = sequence.mask()
            ids.write(array("I", sequence.ids))
            trained.write(mask)
            key = (record.key + sequence.block) % 2**64
            if sequence.extras:  # a row that is kept for a grader may have dates and decimals
                extras_end += extras.write(json.dumps(sequence.extras, default=str).encode())
            about = record.row, key, record.difficulty, sequence.truncated, extras_end
            rows.append((tokens, length, mask.count(1, 1), *about))
            count, tokens = count + 1, tokens + length
            if len(rows) == 4096:
                index.write(np.array(rows, INDEX).tobytes())
                rows.clear()
        index.write(np.array(rows, INDEX).tobytes())
    return {"sequences": count, "tokens": tokens, "extras": extras_end}


def forget_unused(root: Path) -> None:
    """Delete the entries that have long been unused. A running job keeps its mapping of a deleted one."""
    for entry in root.iterdir():
        days = 1 if entry.name.startswith("partial-") else UNUSED_DAYS
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > days * 86_400:
                remove(entry)
