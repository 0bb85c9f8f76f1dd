"""The memory and CPU that this process uses and may use, as the operating system reports them."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from loraworks.system.sizes import parse_size

# For cgroup v2 and v1: its limit, its use, and the statistic that counts as free.
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_STATUS = Path("/proc/self/status")


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _status(field: str) -> int | None:
    """Return one size from the process's status. A run reads this often, so the rest is not parsed."""
    with suppress(OSError, IndexError):
        return int(_STATUS.read_bytes().partition(f"\n{field}:".encode())[2].split(maxsplit=1)[0]) * 1024
    return None


def resident() -> int:
    return _status("VmRSS") or psutil.Process().memory_info().rss


def peak_resident() -> int:
    # On Linux, getrusage's figure includes the parent's peak before the exec.
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _status("VmHWM") or usage * (1 if sys.platform == "darwin" else 1024)


def mapped_data() -> int | None:
    """Return the bytes that RLIMIT_DATA counts, or None where it is not enforced on every mapping."""
    return _status("VmData")


def _groups(controller: str, cgroups: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of each cgroup of this process and of its ancestors, and whether it is v1."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, mount = Path(group.lstrip("/")), controller if controllers else ""
            yield from ((cgroups / mount / level, bool(controllers)) for level in (own, *own.parents))


def _memory_limits(cgroups: Path, membership: Path) -> Iterator[tuple[int, int]]:
    """List each cgroup's memory limit, with what is in use under it."""
    for folder, is_v1 in _groups("memory", cgroups, membership):
        limit, use, reclaimable = _CGROUP_V1 if is_v1 else _CGROUP_V2
        with suppress(OSError, ValueError):  # no such level in a container, or "max"
            used = int((folder / use).read_text()) - _numbers(folder / "memory.stat").get(reclaimable, 0)
            yield int((folder / limit).read_text()), used


def free_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Return the machine's available memory, or the room in the tightest cgroup if that is less."""
    rooms = (limit - used for limit, used in _memory_limits(cgroups, membership))
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def total_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits(cgroups, membership))])


def cpu_quota(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int | None:
    """Return the whole cores that the tightest cgroup allows. More threads than that are throttled."""
    cores = []
    for folder, is_v1 in _groups("cpu", cgroups, membership):
        with suppress(OSError, ValueError):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            cores += [max(1, quota // period)] if quota > 0 else []
    return min(cores, default=None)


def allowed_memory() -> int | None:
    """Return the operator's limit on what a job may use of one device, if there is one."""
    size = os.environ.get("LORAWORKS_DEVICE_MEMORY")
    return parse_size(size) if size else None


def kernel_kills() -> int | None:
    """Return how many processes the kernel has killed for lack of memory, if it reports that."""
    with suppress(OSError, KeyError):
        return _numbers(Path("/proc/vmstat"))["oom_kill"]
    return None
