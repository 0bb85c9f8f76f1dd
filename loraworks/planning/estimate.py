"""Estimating a plan from a model's configuration alone, for a device that this machine need not have."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from loraworks.devices.selection import PRECISIONS, choose_precision
from loraworks.engine.sampling import CacheSizes
from loraworks.formats.plan import AutoSetting, MemorySavings, Parallelism, PlanReport
from loraworks.memory.activations import Activations, further_savings
from loraworks.memory.parameters import ParameterCounts
from loraworks.planning.advice import suggestions
from loraworks.planning.tuner import FRAGMENTATION, HEADROOM, saturating_tokens, worst_micro_batch
from loraworks.spec import Spec
from loraworks.system import host
from loraworks.system.sizes import GIB, MIB, format_size

_GPU_FLOPS = 100e12  # in use, which is between an RTX 4090's and an A100's
_SHARE_OF_MATMUL_RATE = 0.6
_CUDA_RUNTIME = 2 * GIB  # the context, the libraries' code and workspaces, and the allocator's rounding
_CPU_KERNELS = {True: 180 * MIB, False: 50 * MIB}  # their code and caches, in half precision or not
_KEPT_HEAP = 90 * MIB  # what it holds idle, unless use_gradient_checkpointing is true


@dataclass(frozen=True)
class Workload:
    """What is known of a job without its weights. The functions are those of the task's `Batching`."""

    spec: Spec
    parameter_counts: ParameterCounts
    worst: list[Any]  # a device's examples of a step, at their longest
    per_step: int
    steps: int | None
    mean_length: float
    flops: float  # for a token, forward and backward
    length: Callable[[Any], int]
    cost: Callable[[list[Any]], int]
    shortened: Callable[[Any, int], Any]
    traced: Callable[[list[Any]], Activations]
    notes: list[str]
    auto_settings: list[AutoSetting]
    # For a language model: the same with its MLPs in tiles. Its activations can also be offloaded.
    traced_in_tiles: Callable[[list[Any]], Activations] | None = None
    teacher_bytes: int = 0  # what a teacher takes, before the model that is trained is loaded
    cache: CacheSizes | None = None  # if the job samples answers


@dataclass(frozen=True)
class _Layout:
    """How the job would be laid out in a device's memory."""

    parallelism: Parallelism
    fixed_bytes: dict[str, int]  # everything but the activations, by part
    room: float  # for activations, with headroom
    savings: MemorySavings
    longest: Activations  # of the longest example, with those savings
    fits: bool


def estimate(spec: Spec, workload: Callable[[torch.dtype], Workload], device_memory: int) -> PlanReport:
    """Estimate the plan for a CUDA device, unless the spec names another kind."""
    kind = "cuda" if spec.device == "auto" else spec.device
    usual = "bf16" if spec.mixed_precision == "auto" else spec.mixed_precision
    precision = usual if kind == "cuda" else choose_precision(spec, torch.device(kind))
    job = workload(dtype := PRECISIONS[precision])
    spec, worst, notes = job.spec, job.worst, list(job.notes)
    budget, runtime = (
        min(device_memory, spec.memory_limit or device_memory),
        _runtime_bytes(spec, kind, dtype),
    )

    alone = job.traced(worst[:1])
    for parallelism in _parallelisms(job):
        fixed_bytes = _parameter_bytes(job, dtype, parallelism, alone.layers) | {"runtime": runtime}
        if (layout := _lay_out(job, kind, parallelism, fixed_bytes, alone, budget)).fits:
            break
    checkpointed = layout.savings.checkpointed_layers

    pinned = None if spec.micro_batch_tokens == "auto" else spec.micro_batch_tokens
    wanted = pinned or saturating_tokens(kind, dtype, worst, job.cost, job.mean_length)
    max_tokens = min(wanted, job.cost(worst[:1]) * layout.room / alone.peak(checkpointed))
    micro_batch = worst_micro_batch(worst, job.cost, job.shortened, max_tokens)
    activations = (layout.longest if len(micro_batch) == 1 else job.traced(micro_batch)).peak(checkpointed)
    cache = job.cache and max(job.cache.least, min(job.cache.wanted, int(layout.room * FRAGMENTATION)))
    parts = layout.fixed_bytes | working_memory(int(FRAGMENTATION * activations), cache or 0)
    if cache:
        notes.append("The time leaves out sampling, which usually takes longer than the training itself.")
    if layout.savings.offload_activations:
        offloaded = format_size(alone.layers * alone.layer_input)
        notes.append(f"Offloaded activations take {offloaded} of the host's memory for each device.")
    if not alone.traced:
        notes.append("The model cannot be traced, so activations are worked out from its sizes alone.")

    rate = _SHARE_OF_MATMUL_RATE * matmul_rate(dtype) if kind == "cpu" else _GPU_FLOPS * spec.num_devices
    notes.append(f"The time assumes that the device sustains {rate / 1e12:.3g} TFLOP/s.")
    flops = _flops_per_token(job, micro_batch, checkpointed / alone.layers)
    examples = job.per_step * (spec.num_generations if job.cache else 1)
    with_teacher = runtime + job.teacher_bytes if job.teacher_bytes else 0
    if with_teacher:
        notes.append(
            f"Before the first step, the teacher reads the data once, and needs {format_size(with_teacher)}. "
            "That is not part of the expected time."
        )
    peak = max(sum(parts.values()), with_teacher)
    return PlanReport(
        fits=layout.fits and max(with_teacher, sum(layout.fixed_bytes.values()) + (cache or 0)) <= budget,
        estimated=True,
        reason=f"This is an estimate, from the model's configuration: {format_size(peak)} at the peak.",
        peak_memory_bytes=peak,
        memory_by_part=parts,
        micro_batch_tokens=pinned if pinned and pinned <= max_tokens else job.cost(micro_batch),
        gradient_checkpointing=checkpointed > 0,
        **asdict(layout.savings),
        kv_cache_bytes=cache,
        expected_seconds=job.steps and job.steps * examples * job.mean_length * flops / rate,
        suggestions=suggestions(
            spec, dtype, job.parameter_counts, job.length(worst[0]), layout.longest, activations, checkpointed
        ),
        device=kind,
        num_devices=spec.num_devices,
        parallelism=layout.parallelism,
        mixed_precision=precision,
        memory_budget_bytes=budget,
        examples_per_step=job.per_step,
        total_steps=job.steps,
        trainable_parameters=job.parameter_counts.trained,
        total_parameters=job.parameter_counts.total,
        auto_settings=job.auto_settings,
        notes=notes,
    )


def working_memory(activations: int, kv_cache: int) -> dict[str, int]:
    """Return the part of the peak that these make. They take turns, so only the larger one counts."""
    return {"kv_cache": kv_cache} if kv_cache > activations else {"activations": activations}


def _runtime_bytes(spec: Spec, kind: str, dtype: torch.dtype) -> int:
    if kind != "cpu":
        return _CUDA_RUNTIME
    idle_heap = 0 if spec.use_gradient_checkpointing is True else _KEPT_HEAP
    return host.resident() + _CPU_KERNELS[dtype != torch.float32] + idle_heap


def _parallelisms(job: Workload) -> list[Parallelism]:
    """Return the kinds of parallelism to try, the preferred one first."""
    if job.spec.num_devices == 1:
        return ["none"]
    if job.spec.parallelism != "auto":
        return [job.spec.parallelism]
    return ["ddp", "fsdp"] if job.parameter_counts.shardable else ["ddp"]


def _parameter_bytes(
    job: Workload, dtype: torch.dtype, parallelism: Parallelism, layers: int
) -> dict[str, int]:
    spec, counts = job.spec, job.parameter_counts
    shards = spec.num_devices if parallelism == "fsdp" else 1
    parts = counts.bytes_by_part(spec, dtype, shards)
    # A quantised layer is dequantised while it runs, and FSDP holds two gathered layers at a time.
    unpacked = counts.quantizable if spec.quantization != "none" else counts.shardable * (shards > 1)
    parts["weights"] += (1 if shards == 1 else 2) * unpacked // layers * dtype.itemsize
    return parts


def _lay_out(
    job: Workload,
    kind: str,
    parallelism: Parallelism,
    fixed_bytes: dict[str, int],
    alone: Activations,
    budget: int,
) -> _Layout:
    setting, fixed = job.spec.use_gradient_checkpointing, sum(fixed_bytes.values())
    room, free = (budget * HEADROOM - fixed) / FRAGMENTATION, (budget - fixed) / FRAGMENTATION
    checkpointed = alone.fewest_checkpointed(room) if setting == "auto" else alone.layers * setting
    savings, longest = _savings_that_fit(job, kind, MemorySavings(checkpointed), alone, free)
    return _Layout(parallelism, fixed_bytes, room, savings, longest, fits=longest.peak(checkpointed) <= free)


def _flops_per_token(job: Workload, micro_batch: list[Any], checkpointed_share: float) -> float:
    """Weight gradients and recomputation each add half. A shared prefix is computed only once."""
    computed_share = job.cost(micro_batch) / sum(map(job.length, micro_batch))
    return (
        job.flops
        * (1.5 if job.spec.method == "full" else 1)
        * (1 + 0.5 * checkpointed_share)
        * computed_share
    )


def _savings_that_fit(
    job: Workload, kind: str, savings: MemorySavings, alone: Activations, room: float
) -> tuple[MemorySavings, Activations]:
    """Return these savings, or the first further ones that fit the longest example, and its activations."""
    layers, longest = savings.checkpointed_layers, alone
    if alone.peak(layers) > room and layers and job.traced_in_tiles:
        tiles = job.traced_in_tiles(job.worst[:1])
        for savings in further_savings(
            layers, offload=kind == "cuda", tile=tiles.per_layer < alone.per_layer
        ):
            longest = (tiles if savings.tiled_mlp else alone).with_savings(savings)
            if longest.peak(layers) <= room:
                break
    return savings, longest


def matmul_rate(dtype: torch.dtype) -> float:
    """Measure this CPU's best floating-point operations a second on large matrices."""
    square, times = torch.rand(1024, 1024).to(dtype), list[float]()
    while len(times) < 30 and sum(times) < 1:
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(times)
