"""A folder of safetensors files that hold what a frozen model computed, each named by a hash of its input."""

import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from loraworks.data.tokens.cache import forget_unused
from loraworks.errors import StorageError, writing_to
from loraworks.system.sizes import GIB

Tensors = dict[str, torch.Tensor]

MAX_BYTES = 256 * GIB  # of one job's entries


@dataclass(frozen=True)
class TensorCache:
    """The version is part of an entry's name, so an entry of another is never read, only made again."""

    root: Path
    version: int

    def path(self, key: object) -> Path:
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        return self.root / f"v{self.version}-{digest}.safetensors"

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Return the context in which entries are written."""
        with writing_to(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            forget_unused(self.root)
            yield


def is_whole(entry: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(entry, "numpy"):
        os.utime(entry)
        return True
    return False


def write_entry(entry: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    partial = entry.with_name(f"partial-{secrets.token_hex(8)}")
    partial.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
    partial.replace(entry)


def read_entry(entry: Path, *names: str) -> Tensors:
    """Return the named tensors of an entry, or all of them."""
    try:
        os.utime(entry)  # or a job that runs for weeks would have it forgotten
        with safe_open(entry, "numpy") as file:  # which copies, and keeps no mapping of the file
            return {name: torch.from_numpy(file.get_tensor(name)) for name in names or file.keys()}
    except (OSError, SafetensorError):
        raise StorageError(
            f"{entry} was removed or damaged while the job ran. Start it again; it goes on from its last "
            "checkpoint."
        ) from None
