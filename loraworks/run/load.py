"""The second stage of a run: load the model within the memory budget, and check the fast path."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from loraworks.devices.meters import MemoryMeter, meter_for
from loraworks.devices.selection import device_name, process_settings
from loraworks.engine.task import Task
from loraworks.formats.plan import FastPathReport, MemorySavings
from loraworks.ipc.progress import ProgressReporter
from loraworks.memory.insufficient import InsufficientMemoryError, insufficient_memory
from loraworks.models.sharding import held_parameters
from loraworks.run.prepare import PreparedRun
from loraworks.system.sizes import MIB, format_size

log = logging.getLogger(__name__)

T = TypeVar("T")

_RUNTIME_STILL_TO_COME = 256 * MIB  # kernels, their caches and the check of the fast path


@dataclass(frozen=True)
class LoadedRun(PreparedRun):
    """A run whose model is on its device. Its parameter counts now include heads and new tokens."""

    task: Task
    meter: MemoryMeter
    fast_path: FastPathReport
    parameters_per_rank: list[int]  # how many of the model's parameters each process holds

    def all_notes(self) -> list[str]:
        return [*self.notes, *(note for note in dict.fromkeys(self.task.notes) if note not in self.notes)]


def can_shard(run: PreparedRun) -> bool:
    """Say whether `parallelism: auto` may still try FSDP."""
    return (run.spec.parallelism, run.parallelism) == ("auto", "ddp") and run.parameter_counts.shardable > 0


def with_sharding_fallback(run: PreparedRun, work: Callable[[PreparedRun], T]) -> T:
    """Return `work(run)`. If a copy of the base does not fit on each device, try again with FSDP."""
    try:
        return work(run)
    except InsufficientMemoryError:
        if not can_shard(run):
            raise
    gc.collect()  # frees the copy, before free memory is measured again
    note = "The job does not fit with a copy of the base on each device, so it is sharded."
    return work(replace(run, parallelism="fsdp", notes=(*run.notes, note)))


@contextmanager
def open_device(run: PreparedRun, check_stop: Callable[[], None] = lambda: None) -> Iterator[MemoryMeter]:
    """Apply the run's process-wide settings and its memory limit, and undo them afterwards."""
    with (
        # This comes first, so that the budget leaves out what a grading model takes.
        run.builder.running_graders(run.ranks, check_stop),
        process_settings(run.spec, run.device),
        closing(meter_for(run.device, run.spec, run.ranks.info.local_size)) as meter,
    ):
        # One plan serves all ranks, so it is made for the one with the least memory.
        meter.budget, meter.limited = min(run.ranks.all_gather((meter.budget, meter.limited)))
        yield meter


def load(run: PreparedRun, meter: MemoryMeter, progress: ProgressReporter) -> LoadedRun:
    """Load the model and check the fast path. Raise `InsufficientMemoryError` if it is too big."""
    _log_summary(run)
    progress.update(phase="loading")
    kept = run.builder.kept_base.size_bytes if run.builder.kept_base else 0  # it is reused, or else freed
    weights, used = sum(run.parameter_bytes().values()), int(run.ranks.all_reduce_max(meter.used() - kept))
    may_fit = used + weights <= meter.budget
    if may_fit and (loaded := run.ranks.unless_out_of_memory(lambda: _load(run, meter, progress))):
        return loaded
    raise _does_not_fit(run, meter, used, weights)


def _load(run: PreparedRun, meter: MemoryMeter, progress: ProgressReporter) -> LoadedRun:
    run.builder.fill_cache(run.spec, meter, run.ranks, progress.update)
    task = run.builder.load(run.spec, run.dtype, meter, run.ranks if run.parallelism == "fsdp" else None)
    meter.release()
    progress.update(phase="checking")
    fast_path = _choose_path(run, task, meter)
    counts = replace(run.parameter_counts, trained=sum(p.numel() for p in task.parameters.values()))
    return LoadedRun(
        **vars(replace(run, parameter_counts=counts)),
        task=task,
        meter=meter,
        fast_path=fast_path,
        parameters_per_rank=run.ranks.all_gather(held_parameters(task.model)),
    )


def _choose_path(run: PreparedRun, task: Task, meter: MemoryMeter) -> FastPathReport:
    """Check the fast path. If memory runs out, check it again with every layer checkpointed."""
    if not (fast_path := run.ranks.unless_out_of_memory(lambda: task.choose_path(meter, run.ranks))):
        meter.stop_keeping_freed_memory()
        meter.release()
        task.memory.apply(MemorySavings(checkpointed_layers=task.memory.layers))
        fast_path = task.choose_path(meter, run.ranks)
    meter.release()
    if run.spec.compile is True and not fast_path.used:
        task.notes.append(
            "The kernels could not be compiled (they need the fast path), so they run uncompiled."
        )
    for note in dict.fromkeys([*task.notes, *fast_path.fallbacks]):
        log.warning("%s", note)
    if fast_path.used:
        log.info("%s %s", fast_path.reason, fast_path.what_ran())
    elif run.spec.fast_path:
        log.warning("%s Training falls back to the plain path.", fast_path.reason)
    return fast_path


def _log_summary(run: PreparedRun) -> None:
    builder, device = run.builder, device_name(run.device)
    for note in run.notes:
        log.warning("%s", note)
    log.info(
        "%d examples to train on and %d held out; %d steps of %d, on %s in %s.",
        builder.training_examples,
        len(builder.held_out),
        builder.order.total_steps,
        builder.order.per_step,
        device if run.ranks.size == 1 else f"{run.ranks.size} x {device} with {run.parallelism.upper()},",
        str(run.dtype).removeprefix("torch."),
    )


def _does_not_fit(run: PreparedRun, meter: MemoryMeter, used: int, weights: int) -> InsufficientMemoryError:
    spec, runtime = run.spec, used + _RUNTIME_STILL_TO_COME
    longest, _ = run.builder.longest_activations(spec, run.dtype)
    activations = longest.peak(0 if spec.use_gradient_checkpointing is False else longest.layers)
    why = (
        f"({format_size(weights)} for weights and optimiser, {format_size(runtime)} for the runtime, "
        f"and an estimated {format_size(activations)} for its longest example)"
    )
    fixes = [f"lower rank or {spec.size_setting()}"] if used + weights <= meter.budget else []
    needed = runtime + weights + activations
    return insufficient_memory(spec, meter, needed, why, fixes, fp32=run.dtype == torch.float32)
