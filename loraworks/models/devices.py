"""The device and the precision that a job runs with."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loraworks.errors import SpecError
from loraworks.memory.host import cpu_quota
from loraworks.ranks.place import Place
from loraworks.spec import Spec

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "no": torch.float32}


def choose_device(spec: Spec, place: Place) -> torch.device:
    if (kind := device_kind(spec, place)) != "cuda":
        return torch.device(kind)
    if place.size > 1:
        torch.cuda.set_device(place.local_rank)
    return torch.device("cuda", torch.cuda.current_device())


def use_expandable_segments() -> None:
    """Passes of varying length fragment the default allocator. This is read when CUDA starts."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


def device_kind(spec: Spec, place: Place) -> str:
    use_expandable_segments()
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(k for k, there in present.items() if there) if spec.device == "auto" else spec.device
    if not present[kind]:
        raise SpecError(
            f"The job is for {kind}, but this machine has none that its torch can use. Set device=cpu, "
            "or install a build of torch for it.",
            "device",
        )
    if kind == "mps" and place.size > 1:
        raise SpecError(
            f"num_devices is {place.size}, but MPS is a single device. Set num_devices=1, or device=cpu.",
            "num_devices",
        )
    if kind == "cuda" and place.local_size > (count := torch.cuda.device_count()):
        raise SpecError(
            f"The job needs {place.local_size} CUDA devices on this machine, one for each rank, but torch "
            f"sees {count}. Lower num_devices, or add to CUDA_VISIBLE_DEVICES.",
            "num_devices",
        )
    return kind


def choose_precision(spec: Spec, device: torch.device) -> str:
    if spec.mixed_precision != "auto":
        return spec.mixed_precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "mps":
        return "no"
    return "bf16" if torch.cpu._is_amx_tile_supported() or has_fast_bf16_pairs() else "no"


def has_fast_bf16_pairs() -> bool:
    """AVX-512's products of bf16 pairs run at twice fp32's rate on AMD's cores, and at half on a Xeon's."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_bf16")) and "Intel" not in cpu.get("cpu_name", "")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"


def usable_threads() -> int:
    """torch counts the machine's cores, not the container's share of them."""
    threads = torch.get_num_threads()
    return threads if "OMP_NUM_THREADS" in os.environ else min(threads, cpu_quota() or threads)


@contextmanager
def process_settings(spec: Spec, device: torch.device) -> Iterator[None]:
    """What a job sets for the whole process, put back afterwards for the library's callers."""
    matmul = torch.backends.cuda.matmul
    before, threads = matmul.fp32_precision, torch.get_num_threads()
    torch.set_num_threads(usable_threads())
    if device.type == "cuda":
        matmul.fp32_precision = "tf32" if spec.use_tf32 else "ieee"
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        matmul.fp32_precision = before
        torch.set_num_threads(threads)
