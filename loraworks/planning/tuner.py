"""Choosing the micro-batch size and the memory savings, by running the largest real micro-batches."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from loraworks.data.sampling.order import ExampleOrder
from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.sampling import Sampler
from loraworks.engine.task import Task
from loraworks.formats.plan import MemorySavings, Plan, Probe
from loraworks.memory.insufficient import InsufficientMemoryError, insufficient_memory, no_room_to_sample
from loraworks.memory.parameters import optimizer_state_bytes
from loraworks.spec import Spec
from loraworks.system.sizes import MIB, format_size

_MIN_SPEEDUP = 1.03  # a larger micro-batch must be this much faster to be worth its memory
HEADROOM = 0.92  # the share of the budget to plan for, since micro-batches of varying length fragment memory
FRAGMENTATION = 1.1  # the memory that activations take, as a multiple of their size
_PEAK_MARGIN = 1.05  # a run's peak, as a multiple of its probe's
_PROBING_SHARE = 0.1  # the most time to spend on probes, as a share of the job's
_PROBING_FLOOR_SECONDS = 1.0
# Beyond these sizes, a larger micro-batch is hardly faster. A CPU's timings are too noisy to compare sizes,
# so it takes the largest that fits, up to this. An accelerator is timed, and uses this only for estimates.
_SATURATING_TOKENS = {"cpu": 2048, "mps": 2048, "cuda": 8192}  # in half precision, and half as many in fp32


def saturating_tokens(
    kind: str, dtype: torch.dtype, worst: list[Any], cost: Callable[[list[Any]], int], mean_length: float
) -> int:
    """Return the micro-batch size beyond which a larger one is hardly faster.

    It is rounded to whole examples. It is a whole step if the step's examples share so long a prefix that
    more of them add little.
    """
    tokens = _SATURATING_TOKENS[kind] * 2 // dtype.itemsize
    usual, step = int(tokens // mean_length * mean_length), cost(worst)
    return step if step <= max(usual, 1.5 * cost(worst[:1])) else usual


def worst_micro_batch(
    worst: list[Any], cost: Callable[[list[Any]], int], shortened: Callable[[Any, int], Any], tokens: float
) -> list[Any]:
    """Return the micro-batch of this many tokens that needs most memory.

    That is the longest examples, and the start of the next one.
    """
    count = max(1, bisect_right(range(1, len(worst) + 1), tokens, key=lambda n: cost(worst[:n])))
    micro_batch, left = worst[:count], int(tokens - cost(worst[:count]))
    if (
        count < len(worst)
        and left > 1
        and cost(fuller := [*micro_batch, shortened(worst[count], left)]) <= tokens
    ):
        return fuller
    return micro_batch


class Tuner:
    """Finds a plan by probing: running a micro-batch forward and backward, and measuring it.

    Probes change no weight, optimiser state or random state. All ranks run each probe and take the worst of
    their figures, so all come to the same plan.
    """

    def __init__(
        self,
        spec: Spec,
        task: Task,
        meter: MemoryMeter,
        ranks: Ranks,
        order: ExampleOrder,
        mean_length: float,
    ) -> None:
        self._spec, self._task, self._meter, self._ranks = spec, task, meter, ranks
        # The worst case for one rank's share of a step, the longest example first.
        self._per_rank, self._steps = math.ceil(order.per_step / ranks.size), order.total_steps
        answers = task.sampler.answers_per_prompt if task.sampler else 1
        self._worst = task.batching.longest(self._per_rank * answers)
        self._mean_length = mean_length
        self._total_tokens = mean_length * answers * order.per_step * order.total_steps / ranks.size
        self._probes: list[Probe] = []
        self._optimizer_bytes = sum(optimizer_state_bytes(spec, p.numel()) for p in task.parameters.values())
        self._idle_bytes = int(ranks.all_reduce_max(meter.used()))
        self._needs_warm_up = meter.device.type != "cpu"

    def plan(self, memory_kills: int = 0) -> Plan:
        """Return the plan with the fewest memory savings that fits.

        `memory_kills` counts the earlier attempts that were killed for lack of memory. After one, examples go
        through one at a time, and after two, with gradient checkpointing.
        """
        plan = self._plan_micro_batches(memory_kills)
        return self._with_cache(plan, self._task.sampler, memory_kills) if self._task.sampler else plan

    def _with_cache(self, plan: Plan, sampler: Sampler, memory_kills: int) -> Plan:
        """Add the largest key-value cache that fits. It is never held together with activations."""
        meter, sizes = self._meter, sampler.cache_sizes(self._per_rank)
        room = meter.budget * HEADROOM - self._optimizer_bytes - self._idle_bytes
        size = max(sizes.least, int(min(sizes.wanted, room)) // 4**memory_kills)

        def sample() -> float:
            held = torch.ones(self._optimizer_bytes, dtype=torch.uint8, device=meter.device)
            seconds = sampler.probe(self._per_rank, size, meter)
            del held
            return seconds

        while True:
            meter.reset_peak()
            seconds = self._ranks.unless_out_of_memory(lambda: meter.within_limit(sample))
            peak = int(self._ranks.all_reduce_max(meter.peak()))
            meter.release()
            if seconds is not None and peak <= meter.budget:
                break
            if size == sizes.least and not meter.stop_keeping_freed_memory():
                needed = self._idle_bytes + self._optimizer_bytes + size
                raise no_room_to_sample(self._spec, meter, max(peak, needed), self._task.dtype)
            size = max(sizes.least, size * 2 // 3)
        fewer = "" if size == sizes.wanted else ", so a step's answers take turns"
        return replace(
            plan,
            kv_cache_bytes=size,
            peak_memory_bytes=max(plan.peak_memory_bytes, peak),
            expected_seconds=plan.expected_seconds + self._steps * self._ranks.all_reduce_max(seconds),
            reason=f"{plan.reason} Sampling has a key-value cache of {format_size(size)}{fewer}.",
        )

    def _plan_micro_batches(self, memory_kills: int) -> Plan:
        setting, layers = self._spec.use_gradient_checkpointing, self._task.memory.layers
        min_layers = layers if setting is True or (setting == "auto" and memory_kills >= 2) else 0
        max_layers = 0 if setting is False else layers
        if not (first := self._first_that_fits(min_layers, max_layers)):
            return self._beyond_checkpointing(max_layers)
        if memory_kills:
            tokens, chosen = 1, first
            reason = "An attempt was killed for memory, so examples go one at a time."
        elif self._spec.micro_batch_tokens == "auto":
            on_cpu = self._meter.device.type == "cpu"
            chosen, reason = self._size_for_cpu(first) if on_cpu else self._size_by_timing(first)
            tokens = chosen.tokens
        else:
            tokens, chosen, reason = self._size_from_setting(first, self._spec.micro_batch_tokens)
        if first.checkpointed_layers > min_layers:
            count = first.checkpointed_layers
            reason += f" For the longest example to fit, {count} of {layers} layers are checkpointed."
        return self._make_plan(tokens, chosen, MemorySavings(first.checkpointed_layers), reason)

    def _beyond_checkpointing(self, layers: int) -> Plan:
        """Try offloading and tiling, for a longest example that does not fit with `layers` checkpointed."""
        savings, longest = MemorySavings(layers), self._worst[:1]
        further = self._ranks.all_gather(self._task.memory.further_savings(longest) if layers else [])
        for savings in min(further, key=len):
            if probe := self._probe(longest, savings):
                reason = (
                    f"For the longest example to fit, all {layers} layers are checkpointed, and "
                    f"{savings.beyond_checkpointing()}."
                )
                pinned = self._spec.micro_batch_tokens
                tokens = probe.tokens if pinned == "auto" else min(pinned, probe.tokens)
                return self._make_plan(tokens, probe, savings, reason)
        raise self._does_not_fit(savings)

    def _make_plan(self, tokens: int, chosen: Probe, savings: MemorySavings, reason: str) -> Plan:
        self._meter.release()
        peak = min(int(chosen.peak_memory_bytes * _PEAK_MARGIN), self._meter.budget)
        peak = max(peak, int(self._ranks.all_reduce_max(self._meter.job_peak())))
        seconds, probes = self._total_tokens / chosen.rate, list(self._probes)
        return Plan(
            micro_batch_tokens=tokens,
            peak_memory_bytes=peak,
            expected_seconds=seconds,
            reason=reason,
            probes=probes,
            **asdict(savings),
        )

    def _room(self) -> float:
        """Return the bytes of the budget that are left for activations."""
        held = (
            self._optimizer_bytes + sum(p.nbytes for p in self._task.parameters.values()) + self._idle_bytes
        )
        return self._meter.budget * HEADROOM - held

    def _first_that_fits(self, min_layers: int, max_layers: int) -> Probe | None:
        """Probe the longest example with as few layers checkpointed as make it fit.

        An estimate gives the number to start from, and it is raised until a probe fits. Before that, the
        allocator stops keeping freed memory, because a fragmented heap loses what checkpointing saves.
        """
        task, longest, count = self._task, self._worst[:1], min_layers
        if (
            min_layers < max_layers
            and task.memory.estimate(longest, traced=False).peak(min_layers) > self._room()
        ):
            count = task.memory.estimate(longest, traced=True).fewest_checkpointed(
                self._room() / FRAGMENTATION
            )
        while not (probe := self._probe(longest, MemorySavings(count), repeat=self._needs_warm_up)):
            if self._meter.stop_keeping_freed_memory():
                continue
            if count == max_layers:
                return None
            count = min(max_layers, count + max(1, max_layers // 4))
        return probe

    def _micro_batches(self, most_tokens: float) -> list[list[Any]]:
        """Return the longest 2, 4, 8, ... examples. Each is the worst case for a micro-batch of its size."""
        count = len(self._worst)
        while count > 1 and self._task.batching.cost(self._worst[:count]) > most_tokens:
            count -= 1
        sizes = sorted({min(2**power, count) for power in range(count.bit_length() + 1)} - {1})
        return [self._worst[:size] for size in sizes]

    def _size_for_cpu(self, first: Probe) -> tuple[Probe, str]:
        """Choose a CPU's size: the largest that fits, up to the size at which the CPU is saturated."""
        task, reason = self._task, "A larger split would take more memory and be little faster."
        usual = saturating_tokens("cpu", task.dtype, self._worst, task.batching.cost, self._mean_length)
        tokens = min(usual, task.batching.max_tokens)
        if tokens >= task.batching.cost(self._worst):
            reason = "A whole step fits in one micro-batch."
        while tokens > first.tokens:
            if probe := self._probe_larger(
                worst_micro_batch(self._worst, task.batching.cost, task.batching.shortened, tokens), first
            ):
                return probe, reason
            tokens, reason = tokens * 2 // 3, "It is the largest split that fits in memory."
        return first, reason

    def _size_by_timing(self, first: Probe) -> tuple[Probe, str]:
        """Choose an accelerator's size by timing. Sizes ascend, since the allocator keeps what it takes."""
        started = time.perf_counter() - first.seconds
        chosen, last, misses = first, first, 0
        for micro_batch in self._micro_batches(self._task.batching.max_tokens):
            allowed = max(_PROBING_FLOOR_SECONDS, _PROBING_SHARE * self._total_tokens / chosen.rate)
            left = allowed - self._ranks.all_reduce_max(time.perf_counter() - started)
            expected = last.seconds * self._task.batching.cost(micro_batch) / last.tokens
            if expected > left:
                return chosen, "The job is too short for a larger split to repay measuring it."
            if not (probe := self._probe_larger(micro_batch, last, repeat=self._needs_warm_up)):
                return chosen, "It is the fastest split that fits in memory."
            last = probe
            chosen, misses = (probe, 0) if probe.rate > chosen.rate * _MIN_SPEEDUP else (chosen, misses + 1)
            if misses == 2:  # a GPU may be idle at two sizes in a row
                break
        if misses:
            return chosen, f"A larger split takes more memory and is less than {_MIN_SPEEDUP - 1:.0%} faster."
        return chosen, "It is the largest split that a step allows, and the fastest."

    def _size_from_setting(self, first: Probe, pinned: int) -> tuple[int, Probe, str]:
        """Check the user's `micro_batch_tokens`, and lower it if it does not fit."""
        chosen = first
        for micro_batch in self._micro_batches(min(pinned, self._task.batching.max_tokens)):
            if not (probe := self._probe_larger(micro_batch, chosen)):
                return (
                    chosen.tokens,
                    chosen,
                    f"micro_batch_tokens={pinned} does not fit in memory, so it was lowered.",
                )
            chosen = probe
        return pinned, chosen, "micro_batch_tokens pins it."

    def _probe_larger(self, micro_batch: list[Any], last: Probe, *, repeat: bool = False) -> Probe | None:
        """Probe a larger micro-batch, unless an estimate shows that it cannot fit."""
        layers = last.checkpointed_layers

        def may_fit(*, traced: bool) -> bool:
            estimate = self._task.memory.estimate(micro_batch, traced=traced)
            return FRAGMENTATION * estimate.peak(layers) <= self._room()

        # The formula is quick but errs on the high side, so a trace has the last word.
        if not (may_fit(traced=False) or may_fit(traced=True)):
            return None
        probe = self._probe(micro_batch, MemorySavings(layers), repeat=repeat)
        return probe if probe and probe.peak_memory_bytes <= self._meter.budget * HEADROOM else None

    def _probe(self, micro_batch: list[Any], savings: MemorySavings, *, repeat: bool = False) -> Probe | None:
        """Measure one micro-batch, or return None if it does not fit.

        With `repeat`, a second run is timed, because on a GPU the first also loads kernels.
        """
        task, meter = self._task, self._meter
        parameters = list(task.parameters.values())

        def forward_and_backward() -> float:
            # As in a step's later micro-batches, the optimiser's state and gradients are there already.
            held = torch.ones(self._optimizer_bytes, dtype=torch.uint8, device=meter.device)
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            for _ in range(1 + repeat):
                started = meter.clock()
                with task.loss.unchanged_weights():
                    loss = task.loss.probe_loss(micro_batch)
                    meter.sample()
                    loss.backward()
                seconds = max(1e-6, meter.clock() - started)
            meter.sample()
            del held
            return seconds

        task.memory.apply(savings)
        meter.reset_peak()
        seconds = self._ranks.unless_out_of_memory(lambda: meter.within_limit(forward_and_backward))
        peak = int(self._ranks.all_reduce_max(meter.peak()))
        for parameter in parameters:
            parameter.grad = None
        if seconds is None or peak > meter.budget:
            meter.release()
            return None
        seconds = self._ranks.all_reduce_max(seconds)
        rate = sum(map(task.batching.length, micro_batch)) / seconds
        self._probes.append(
            Probe(task.batching.cost(micro_batch), savings.checkpointed_layers, peak, seconds, rate)
        )
        return self._probes[-1]

    def _does_not_fit(self, savings: MemorySavings) -> InsufficientMemoryError:
        """Build the error, extrapolating from the parts of the longest example that do fit."""
        spec, task, longest = self._spec, self._task, self._worst[0]
        length, state = task.batching.length(longest), self._optimizer_bytes
        fixes = []
        # Probe ever longer parts of the example, doubling up to half of it, until one does not fit.
        for cut in (length >> shift for shift in range(length.bit_length() - 3, 0, -1)):
            if not self._probe([task.batching.shortened(longest, cut)], savings):
                break
        fitting = self._probes[-1:]
        if spec.size_setting() == "resolution":
            fixes.append("lower resolution")
        elif fitting:
            fixes.append(f"set max_seq_length={fitting[0].tokens}, which was measured to fit")
        if state > 16 * MIB and not spec.use_8bit_optimizer:
            fixes.append(
                f"set use_8bit_optimizer=true, which saves {format_size(state * 0.75)}, or lower rank"
            )
        needed = _extrapolate_peak(self._probes[-2], self._probes[-1], length) if len(self._probes) > 1 else 0
        # The extrapolation is trusted only if it starts from a quarter of the length or more, and exceeds
        # the budget. Otherwise a trace gives a second figure, and the larger is reported.
        traced = task.memory.estimate([longest], traced=True, tiled=savings.tiled_mlp)
        rough = self._meter.used() + state * 3 // 2
        rough += traced.with_savings(savings).peak(savings.checkpointed_layers)
        trusted = len(self._probes) > 1 and fitting[0].tokens * 4 >= length and needed > self._meter.budget
        why = f"for its longest example ({length} tokens)"
        fp32 = task.dtype == torch.float32
        return insufficient_memory(
            spec, self._meter, needed if trusted else max(needed, rough), why, fixes, fp32=fp32
        )


def _extrapolate_peak(low: Probe, high: Probe, tokens: int) -> int:
    """Extrapolate the peak memory of two probes to this many tokens."""
    slope = (high.peak_memory_bytes - low.peak_memory_bytes) / max(1, high.tokens - low.tokens)
    return int(high.peak_memory_bytes + max(0, slope) * (tokens - high.tokens))
