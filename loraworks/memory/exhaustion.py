"""Telling running out of memory from other errors."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# oneDNN, when it cannot map a kernel's code or its scratch space.
KERNEL_FAILURES = (
    "could not create a primitive",
    "could not execute a primitive",
    "could not construct a memory",
    " failed, switching to",
)
_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    "alloc_failed",
    "can't start new thread",
    *KERNEL_FAILURES,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """`work()`, or None if memory ran out.

    A caught exception holds its frames and so their tensors. Returning lets go of it, so that the
    caller retries with the memory free.
    """
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None
