"""One device's memory: how much there is, how much is used, and a real cap on it."""

import gc
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loraworks.memory import host
from loraworks.sizes import MIB, format_size


class Meter:
    """`available` is the most that this process could hold; `limit` is the user's `memory_limit`."""

    def __init__(self, device: torch.device, available: int, limit: int | None) -> None:
        self.device, self.available = device, available
        self.limited = limit is not None and limit <= available
        self.budget = min(available, limit or available)
        self._seen = self._highest = 0

    def describe_budget(self) -> str:
        source = "memory_limit is" if self.limited else f"the {self.device.type} device has only"
        return f"{source} {format_size(self.budget)}"

    def used(self) -> int:
        raise NotImplementedError

    def _peak_since_mark(self) -> int:
        return 0

    def mark(self) -> None:
        """Start the stretch that `peak` reports on."""
        self.peak()
        self._seen = 0

    def sample(self) -> None:
        """Call where use is likely highest, for systems that keep no peak that can be reset."""
        self._seen = max(self._seen, self.used())

    def peak(self) -> int:
        self.sample()
        self._seen = max(self._seen, self._peak_since_mark())
        self._highest = max(self._highest, self._seen)
        return self._seen

    def highest(self) -> int:
        """The peak of the whole job, probing included."""
        self.peak()
        return self._highest

    def release(self) -> None:
        gc.collect()

    def clock(self) -> float:
        """Seconds, for timing work that the device has finished."""
        raise NotImplementedError

    @contextmanager
    def capped(self) -> Iterator[None]:
        """Inside, going past the budget raises. Only model work runs there, since it can be redone."""
        yield


class CpuMeter(Meter):
    """Memory is resident memory. The kernel kills instead of raising, so RLIMIT_DATA is the cap."""

    # Library code that is paged in later is resident, but is not counted by RLIMIT_DATA.
    _CODE_TO_COME = 48 * MIB

    def __init__(self, device: torch.device, limit: int | None) -> None:
        torch.ones(512, 512) @ torch.ones(512, 512)  # starts the threads, whose stacks count
        resident, mapped = host.resident(), host.mapped_data()
        self._gap = None if mapped is None else mapped - resident - self._CODE_TO_COME
        available = resident + host.free_memory()
        outer = resource.getrlimit(resource.RLIMIT_DATA)[0]
        if self._gap is not None and outer != resource.RLIM_INFINITY:
            available = min(available, outer - self._gap - self._CODE_TO_COME)
        super().__init__(device, available, limit)
        self._peak_at_mark = host.peak_resident()

    def used(self) -> int:
        return host.resident()

    def mark(self) -> None:
        super().mark()
        self._peak_at_mark = host.peak_resident()

    def _peak_since_mark(self) -> int:
        # The kernel's peak could be reset, but that would falsify it for everyone else who reads it.
        peak = host.peak_resident()
        return peak if peak > self._peak_at_mark else 0

    def release(self) -> None:
        super().release()
        host.return_freed_memory()

    def clock(self) -> float:
        # Less the kernel's time: a larger probe faults in new pages, which training does only once.
        return (
            time.perf_counter() - resource.getrusage(resource.RUSAGE_SELF).ru_stime / torch.get_num_threads()
        )

    @contextmanager
    def capped(self) -> Iterator[None]:
        outer = resource.getrlimit(resource.RLIMIT_DATA)
        if self._gap is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (max(1, self.budget + self._gap), outer[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, outer)


class CudaMeter(Meter):
    """Memory is what torch's allocator has reserved."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        free, self._total = torch.cuda.mem_get_info(device)
        super().__init__(device, free + torch.cuda.memory_reserved(device), limit)

    def used(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def mark(self) -> None:
        super().mark()
        torch.cuda.reset_peak_memory_stats(self.device)

    def _peak_since_mark(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def clock(self) -> float:
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def capped(self) -> Iterator[None]:
        torch.cuda.set_per_process_memory_fraction(min(1.0, self.budget / self._total), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self.device)


class MpsMeter(Meter):
    """Memory is what the Metal driver has allocated for this process."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self._recommended = torch.mps.recommended_max_memory()
        super().__init__(device, min(self._recommended, host.free_memory()), limit)

    def used(self) -> int:
        return torch.mps.driver_allocated_memory()

    def release(self) -> None:
        super().release()
        torch.mps.empty_cache()

    def clock(self) -> float:
        torch.mps.synchronize()
        return time.perf_counter()

    @contextmanager
    def capped(self) -> Iterator[None]:
        torch.mps.set_per_process_memory_fraction(self.budget / self._recommended)
        try:
            yield
        finally:
            torch.mps.set_per_process_memory_fraction(1.0)


def meter_for(device: torch.device, limit: int | None) -> Meter:
    return {"cpu": CpuMeter, "cuda": CudaMeter, "mps": MpsMeter}[device.type](device, limit)
