"""What the operating system says of this process's memory."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from loraworks.sizes import parse_size

# For cgroup v2 and v1: where it is mounted, its limit, its use, and the statistic that counts as free.
_CGROUP_V2 = "", "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _status(field: str) -> int | None:
    with suppress(OSError, KeyError):
        return _numbers(Path("/proc/self/status"))[field] * 1024
    return None


def resident() -> int:
    return psutil.Process().memory_info().rss


def peak_resident() -> int:
    # On Linux, getrusage's figure includes the parent's peak before the exec.
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _status("VmHWM") or usage * (1 if sys.platform == "darwin" else 1024)


def mapped_data() -> int | None:
    """What RLIMIT_DATA counts, where the system enforces it on every mapping."""
    return _status("VmData")


def free_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The lesser of what the machine has available and the room in the tightest cgroup."""
    rooms = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for folder in (cgroups / mount / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such level in a container, or "max"
                used = int((folder / use).read_text()) - _numbers(folder / "memory.stat").get(reclaimable, 0)
                rooms.append(int((folder / limit).read_text()) - used)
    return max(0, min(rooms))


def allowed_memory() -> int | None:
    """The operator's cap on what a job may use of one device."""
    size = os.environ.get("LORAWORKS_DEVICE_MEMORY")
    return parse_size(size) if size else None


def kernel_kills() -> int | None:
    """How many processes the kernel has killed for memory since it started, if it says."""
    with suppress(OSError, KeyError):
        return _numbers(Path("/proc/vmstat"))["oom_kill"]
    return None
