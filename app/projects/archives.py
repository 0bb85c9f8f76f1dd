"""A folder of artifacts as one zip, written as it is sent."""

import time
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from app.store.storage import Storage


class _Outbox(list[bytes]):
    """It cannot seek, so zipfile puts each file's size after the file."""

    def write(self, data: bytes) -> int:
        self.append(data)
        return len(data)

    def flush(self) -> None:
        pass


def zipped(storage: Storage, files: Mapping[str, tuple[str, int]]) -> Iterator[bytes]:
    """`files` has a place and a size for each name. Weights do not compress, so nothing is."""
    outbox: Any = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for name, (place, size) in files.items():
            entry = zipfile.ZipInfo(name, time.gmtime()[:6])
            entry.file_size, entry.external_attr = size, 0o100644 << 16
            with archive.open(entry, "w") as file:
                for piece in storage.pieces(place, 0, size):
                    file.write(piece)
                    yield b"".join(outbox)
                    outbox.clear()
    yield b"".join(outbox)
