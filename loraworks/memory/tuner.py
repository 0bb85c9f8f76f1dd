"""Choosing how a step is split, by running the worst real batch."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from loraworks.engine.optimizers import state_bytes
from loraworks.engine.task import Task
from loraworks.memory.meters import Meter
from loraworks.memory.shortfall import Shortfall, shortfall
from loraworks.ranks.group import Ranks
from loraworks.sizes import MIB, format_size
from loraworks.spec import Spec

_CLOSE_ENOUGH = 1.03  # a larger split must be this much faster to be worth its memory
_HEADROOM = 0.92  # of the budget, since passes of varying length fragment memory
_PROBING_SHARE = 0.1  # of the job's expected time
_PROBING_FLOOR_SECONDS = 1.0


@dataclass(frozen=True)
class Plan:
    micro_batch_tokens: int
    gradient_checkpointing: bool
    peak_memory_bytes: int
    reason: str
    probes: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Probe:
    tokens: int
    gradient_checkpointing: bool
    peak_memory_bytes: int
    seconds: float
    rate: float  # the examples' own tokens a second: padding counts for nothing, a shared prefix for each


class Tuner:
    """Probes change no weight, optimiser or random state.

    All ranks run each probe and take the worst of their figures, so all come to the same plan.
    """

    def __init__(
        self, spec: Spec, task: Task, meter: Meter, ranks: Ranks, per_step: int, total_tokens: int
    ) -> None:
        self._spec, self._task, self._meter, self._ranks = spec, task, meter, ranks
        self._worst = task.longest(-(-per_step // ranks.size))
        self._total_tokens = total_tokens / ranks.size
        self._probes: list[Probe] = []
        self._repeat = meter.device.type != "cpu"

    def plan(self, memory_kills: int = 0) -> Plan:
        """After a kill for memory, examples go through one at a time; after two, with checkpointing."""
        setting = self._spec.use_gradient_checkpointing
        modes: list[bool] = [setting] if setting != "auto" else [False, True] if memory_kills < 2 else [True]
        first = self._first_that_fits(modes) or (
            self._meter.economise() and self._first_that_fits(modes[-1:])
        )
        if not first:
            raise self._shortfall(modes[-1])
        checkpointing = first.gradient_checkpointing
        if memory_kills:
            tokens, chosen, reason = (
                1,
                first,
                "An attempt was killed for memory, so examples go one at a time.",
            )
        elif self._spec.micro_batch_tokens == "auto":
            chosen, reason = self._fastest(first)
            tokens = chosen.tokens
        else:
            tokens, chosen, reason = self._pinned(first, self._spec.micro_batch_tokens)
        if checkpointing and setting == "auto":
            reason += " Gradient checkpointing is on, because the longest example does not fit without it."
        self._meter.release()
        return Plan(tokens, checkpointing, chosen.peak_memory_bytes, reason, [vars(p) for p in self._probes])

    def _first_that_fits(self, modes: list[bool]) -> Probe | None:
        probes = (self._probe(self._worst[:1], checkpointing, repeat=self._repeat) for checkpointing in modes)
        return next(filter(None, probes), None)

    def _pieces(self, most_tokens: float) -> list[list[Any]]:
        """The longest 2, 4, 8, ... examples: each is the worst case of a split of its size."""
        count = len(self._worst)
        while count > 1 and self._task.cost(self._worst[:count]) > most_tokens:
            count -= 1
        sizes = sorted({min(2**power, count) for power in range(count.bit_length() + 1)} - {1})
        return [self._worst[:size] for size in sizes]

    def _fastest(self, first: Probe) -> tuple[Probe, str]:
        """In ascending order, since the allocator keeps what it takes."""
        started = time.perf_counter() - first.seconds
        chosen, last, misses = first, first, 0
        for piece in self._pieces(self._task.most_tokens):
            allowed = max(_PROBING_FLOOR_SECONDS, _PROBING_SHARE * self._total_tokens / chosen.rate)
            left = allowed - self._ranks.most(time.perf_counter() - started)
            expected = last.seconds * self._task.cost(piece) / last.tokens
            if expected > left:
                return chosen, "The job is too short for a larger split to repay measuring it."
            if not (probe := self._probe_larger(piece, last, repeat=self._repeat)):
                return chosen, "It is the fastest split that fits in memory."
            last = probe
            chosen, misses = (probe, 0) if probe.rate > chosen.rate * _CLOSE_ENOUGH else (chosen, misses + 1)
            # A GPU may be idle at two sizes in a row; a CPU that gains nothing once is saturated.
            if misses == (1 if self._meter.device.type == "cpu" else 2):
                break
        if misses:
            return chosen, "A larger split takes more memory and is less than 3% faster."
        return chosen, "It is the largest split that a step allows, and the fastest."

    def _pinned(self, first: Probe, pinned: int) -> tuple[int, Probe, str]:
        chosen = first
        for piece in self._pieces(min(pinned, self._task.most_tokens)):
            if not (probe := self._probe_larger(piece, chosen)):
                return (
                    chosen.tokens,
                    chosen,
                    f"micro_batch_tokens={pinned} does not fit in memory, so it was lowered.",
                )
            chosen = probe
        return pinned, chosen, "micro_batch_tokens pins it."

    def _probe_larger(self, piece: list[Any], last: Probe, *, repeat: bool = False) -> Probe | None:
        room = self._meter.budget * _HEADROOM
        if len(self._probes) > 1 and _on_line(self._probes[-2], last, self._task.cost(piece)) > room:
            return None
        probe = self._probe(piece, last.gradient_checkpointing, repeat=repeat)
        return probe if probe and probe.peak_memory_bytes <= room else None

    def _probe(self, piece: list[Any], checkpointing: bool, *, repeat: bool = False) -> Probe | None:
        """`repeat` times a second pass, as on a GPU the first also pays for loading kernels."""
        task, meter = self._task, self._meter
        parameters = list(task.parameters.values())

        def rehearse() -> float:
            # As in a step's later passes, optimiser state and gradients are there already.
            size = state_bytes(self._spec, parameters)
            held = torch.ones(size, dtype=torch.uint8, device=meter.device)
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            for _ in range(1 + repeat):
                started = meter.clock()
                loss = torch.stack(list(task.losses(piece, step=0).values())).sum()
                meter.sample()
                loss.backward()
                seconds = max(1e-6, meter.clock() - started)
            meter.sample()
            del held
            return seconds

        task.set_checkpointing(checkpointing)
        meter.mark()
        seconds = self._ranks.fitting(lambda: meter.capped(rehearse))
        peak = int(self._ranks.most(meter.peak()))
        for parameter in parameters:
            parameter.grad = None
        if seconds is None or peak > meter.budget:
            meter.release()
            return None
        seconds = self._ranks.most(seconds)
        self._probes.append(
            Probe(task.cost(piece), checkpointing, peak, seconds, sum(map(task.length, piece)) / seconds)
        )
        return self._probes[-1]

    def _shortfall(self, checkpointing: bool) -> Shortfall:
        """Measure what does fit of the longest example, and extend the line to its whole length."""
        spec, task, longest = self._spec, self._task, self._worst[0]
        length, state = task.length(longest), state_bytes(spec, list(task.parameters.values()))
        fixes = []
        for cut in (length >> shift for shift in range(length.bit_length() - 3, 0, -1)):
            if not self._probe([task.shortened(longest, cut)], checkpointing):
                break
        if fitting := self._probes[-1:]:
            fixes.append(f"set max_seq_length={fitting[0].tokens}, which was measured to fit")
        if state > 16 * MIB and not spec.use_8bit_optimizer:
            fixes.append(
                f"set use_8bit_optimizer=true, which saves {format_size(state * 0.75)}, or lower rank"
            )
        needed = _on_line(self._probes[-2], self._probes[-1], length) if len(self._probes) > 1 else 0
        # Below this there is no line, or one too short to trust.
        rough = self._meter.used() + state * 3 // 2 + task.rough_bytes(length, checkpointing)
        trusted = len(self._probes) > 1 and fitting[0].tokens * 4 >= length and needed > self._meter.budget
        why = f"for its longest example ({length} tokens)"
        fp32 = task.dtype == torch.float32
        return shortfall(spec, self._meter, needed if trusted else max(needed, rough), why, fixes, fp32=fp32)


def _on_line(low: Probe, high: Probe, tokens: int) -> int:
    slope = (high.peak_memory_bytes - low.peak_memory_bytes) / max(1, high.tokens - low.tokens)
    return int(high.peak_memory_bytes + max(0, slope) * (tokens - high.tokens))
