"""This machine's devices. GPUs are asked through NVML, so that no CUDA context is opened."""

import os
import platform
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from app.store.workers import Device
from loraworks.memory.host import total_memory


def find_devices(worker_id: str, most_bytes: int | None) -> list[Device]:
    """Accelerators first. The CPU is the worker's own, so each worker on a machine may run a job on it."""
    total, used = total_memory(), psutil.virtual_memory().used
    busy = psutil.cpu_percent() / 100
    cpu = Device(f"CPU-{worker_id}", "cpu", platform.machine(), total, used, busy, machine=_machine())
    apple = platform.system() == "Darwin" and platform.machine() == "arm64"
    mps = replace(cpu, uuid=f"MPS-{worker_id}", kind="mps", name="Apple GPU", utilization=None)
    accelerators = [mps] if apple else _visible_gpus()
    return [replace(d, memory_bytes=min(d.memory_bytes, most_bytes or 2**62)) for d in (*accelerators, cpu)]


def _machine() -> str:
    """Containers have host names of their own, but share the kernel's boot id."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def environment_for(devices: list[Device], most_bytes: int | None = None) -> dict[str, str]:
    """What confines a trainer to them."""
    cap = {"LORAWORKS_DEVICE_MEMORY": str(most_bytes)} if most_bytes else {}
    return cap | {
        "CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in devices if device.kind == "cuda")
    }


def _visible_gpus() -> list[Device]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    try:
        cards = [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = [name.strip() for name in (visible or "").split(",") if name.strip()]
    return [
        device
        for index, (uuid, devices) in enumerate(cards)
        for device in devices
        if visible is None
        or str(index) in wanted
        or any(uuid.startswith(name) or device.uuid.startswith(name) for name in wanted)
    ]


def _card(index: int) -> tuple[str, list[Device]]:
    """Its UUID, and the card itself or its MIG instances. One that has fallen off the bus has nothing."""
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        return uuid, list(_instances(handle)) if _is_split(handle) else [_described(handle, mig=False)]
    return "", []


def _is_split(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _instances(handle: Any) -> Iterator[Device]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # an empty slot
            yield _described(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index), mig=True)


def _described(handle: Any, mig: bool) -> Device:
    uuid, name, utilization = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), None
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:  # a GPU that shares the machine's memory
        memory = psutil.virtual_memory()
    with suppress(pynvml.NVMLError):  # MIG instances report none
        utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return Device(uuid, "cuda", name, memory.total, memory.used, utilization, mig)
