"""Locks on folders, which the kernel releases if their process dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from loraworks.errors import ConflictError, writing_to


@contextmanager
def locked(folder: Path, flags: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, flags)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def locked_or_refused(folder: Path, refusal: str) -> Iterator[None]:
    """Create a folder and lock it. If another process has the lock, raise a `ConflictError` at once."""
    with ExitStack() as stack:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise ConflictError(refusal) from None
        yield
