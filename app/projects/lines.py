"""Reading whole lines of a stored file that is still being written, and may be written anew."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from app.store.storage import Storage

_CHECKED = 256


def blocks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, cut at the ends of lines, and without a last line that is not whole."""
    rest = b""
    for piece in pieces:
        lines, end, rest = (rest + piece).rpartition(b"\n")
        if end:
            yield lines + end


@dataclass(frozen=True)
class Mark:
    """How far a reader has come. A resumed run rewrites steps, which the sum of the last bytes shows."""

    offset: int = 0
    checksum: int = 0

    @classmethod
    def after(cls, last_bytes: bytes, offset: int) -> "Mark":
        return cls(offset, zlib.crc32(last_bytes[-_CHECKED:]))


class Reader:
    """Its `mark` moves past what it gives."""

    def __init__(self, storage: Storage, place: str | None, mark: Mark) -> None:
        self._storage, self._place, self.mark = storage, place, mark

    def _pieces(self, start: int, end: int | None = None) -> Iterator[bytes]:
        return self._storage.pieces(self._place, start, end) if self._place else iter(())

    def added(self, most: int) -> bytes | None:
        """The lines after the mark. None if they are over `most` bytes, or what was read has changed."""
        start = max(0, self.mark.offset - _CHECKED)
        found, known = b"".join(self._pieces(start, self.mark.offset + most + 1)), self.mark.offset - start
        if Mark.after(found[:known], start + len(found[:known])) != self.mark or len(found) - known > most:
            return None
        end = max(known, found.rfind(b"\n") + 1)
        self.mark = Mark.after(found[:end], start + end)
        return found[known:end]

    def everything(self) -> Iterator[bytes]:
        self.mark, last = Mark(), b""
        for block in blocks(self._pieces(0)):
            last = last[-_CHECKED:] + block[-_CHECKED:]
            self.mark = Mark.after(last, self.mark.offset + len(block))
            yield block

    def tail(self, most: int) -> bytes:
        """The last lines, up to `most` bytes of them."""
        size = (self._storage.size(self._place) if self._place else 0) or 0
        start = max(0, size - most - _CHECKED)
        found = b"".join(self._pieces(start, size))
        skipped = _CHECKED if start else 0
        end = found.rfind(b"\n", skipped) + 1 or (len(found) if start else 0)
        self.mark = Mark.after(found[:end], start + end)
        return found[found.find(b"\n", skipped) + 1 if start else 0 : end]
