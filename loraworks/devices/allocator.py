"""Settings for glibc's allocator, which holds a CPU's tensors. With another C library, they do nothing."""

import ctypes
import mmap
import platform
import resource
import sys
from functools import cache

import torch

from loraworks.system.host import mapped_data
from loraworks.system.sizes import KIB, MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_SMALLEST_HOLE = 16 * KIB


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    return libc


def drop_pages(spent: torch.Tensor) -> None:
    """Release the resident pages behind a tensor that is a view of a memory-mapped file.

    Otherwise they count as resident until the file is closed, and would add up to the whole model. If `spent`
    is not backed by a file, its values are lost.
    """
    if sys.platform == "linux" and spent.is_cpu and spent.is_contiguous():
        start = -(-spent.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (spent.data_ptr() + spent.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _without_growing(libc: ctypes.CDLL, size: int, mapped: int) -> int | None:
    """Allocate from the heap's existing free space, or return None.

    A thread that has once hit the memory limit has moved to another arena. It looks in the main arena only
    when it is refused again, so the limit is lowered here to force that.
    """
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (mapped, limits[1]))
    try:
        return libc.malloc(size)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


class Allocator:
    """Switches glibc between keeping freed memory, which is fast, and returning it, which is compact."""

    def __init__(self) -> None:
        self.keeping = False
        self._plugs: list[int] = []

    def keep_freed_memory(self, keep: bool) -> None:
        """Keep freed blocks in the heap, or go back to glibc's default.

        By default glibc maps and unmaps each large tensor, and page faults take a third of a step.
        """
        if (libc := _glibc()) and keep != self.keeping:
            self.keeping = keep
            libc.mallopt(_M_MMAP_MAX, 0 if keep else 65_536)
            libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 128 * KIB)

    def map_large_blocks(self) -> None:
        """Give each large block its own mapping, so that freeing it returns the memory.

        By default glibc moves blocks of up to 32 MiB to the heap once it has seen one freed.
        """
        self.keep_freed_memory(False)
        if libc := _glibc():
            libc.mallopt(_M_MMAP_THRESHOLD, 256 * KIB)

    def trim(self) -> None:
        """Give free pages back. Free stretches inside the heap stay mapped, as holes."""
        if libc := _glibc():
            libc.malloc_trim(0)

    def plug_holes(self) -> None:
        """Allocate the heap's large holes, and never touch them.

        RLIMIT_DATA counts a hole though it is not resident, and does not see it fill up again. Once
        they are plugged, the limit can be raised by their size and is exact again.
        """
        if not (libc := _glibc()):
            return
        keeping, size = self.keeping, 64 * MIB
        self.keep_freed_memory(False)  # so that a miss is unmapped again
        libc.free(sample := libc.malloc(4 * KIB))
        moved = sample > libc.sbrk(0)
        mapped = mapped_data() or 0
        while size >= _SMALLEST_HOLE:
            address = _without_growing(libc, size, mapped) if moved else libc.malloc(size)
            if address and mapped_data() == mapped:
                self._plugs.append(address)
            else:
                libc.free(address)
                size, mapped = size // 2, mapped_data() or 0
        self.keep_freed_memory(keeping)

    def unplug(self) -> None:
        while self._plugs and (libc := _glibc()):
            libc.free(self._plugs.pop())
