"""One optimiser step or one evaluation, in as many micro-batches as memory requires."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.intervals import intervals, random_groups
from loraworks.engine.micro_batches import split_into_micro_batches
from loraworks.engine.optimizers import build_optimizer
from loraworks.engine.task import Sums, Task
from loraworks.formats.checkpoint import INTERVALS
from loraworks.formats.plan import MemorySavings, Plan
from loraworks.formats.stored import Metrics
from loraworks.memory.insufficient import insufficient_memory
from loraworks.spec import ResolvedSpec

log = logging.getLogger(__name__)

_EXAMPLES_LOADED_AT_ONCE = 128  # in an evaluation
# With FSDP, every rank must take part in every forward pass. So a rank that has fewer micro-batches than
# another runs fillers: examples of this length, whose loss is multiplied by zero.
_FILLER_TOKENS = 4

# Runs one micro-batch. Its second argument is false for a filler, whose result must not count.
MicroBatchWork = Callable[[list[Any], bool], Sums]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    tokens: int
    skipped: bool
    metrics: Metrics


class StepRunner:
    """Owns the optimiser. If memory runs out, it changes the plan and does the same step again.

    Its methods call `check_stop` before each micro-batch. It may raise, with no weight changed.
    """

    def __init__(self, spec: ResolvedSpec, task: Task, meter: MemoryMeter, ranks: Ranks, plan: Plan) -> None:
        self.spec, self.task, self.meter, self.ranks, self.plan = spec, task, meter, ranks, plan
        self.optimizer = build_optimizer(
            spec, task.parameters, lambda name: task.group_of(name).rate_multiplier
        )
        self.scaler = torch.amp.GradScaler(meter.device.type, enabled=task.dtype == torch.float16)
        self.recoveries = 0
        self._parameters = list(task.parameters.values())
        self._groups: dict[str, list[torch.nn.Parameter]] = {}
        for name, parameter in task.parameters.items():
            self._groups.setdefault(task.group_of(name).name, []).append(parameter)
        self._last_micro_batch: list[Any] = []
        task.memory.apply(plan.savings)

    def step(
        self, numbers: Sequence[int], step: int, rate: float, check_stop: Callable[[], None]
    ) -> StepResult:
        """Accumulate the gradient of the numbered examples, and update the weights at this learning rate."""
        task, examples = self.task, self.task.batching.step_examples(numbers, step)
        counts = task.loss.counts(examples)
        task.loss.survey(numbers, partial(self.sum_over, check_stop=check_stop))

        def forward_and_backward(micro_batch: list[Any], is_real: bool) -> Sums:
            sums = task.loss.sums(micro_batch, step)
            self.meter.sample()
            self.scaler.scale(self._total_loss(sums, counts) * is_real).backward()
            return sums

        own = self._run_until_it_fits(examples, forward_and_backward, check_stop)
        # Each rank has divided by the whole step's counts, so their gradients are added, not averaged.
        self.ranks.sum_gradients(self._parameters)
        sums = self._sum_over_ranks(own)
        loss, metrics = float(self._total_loss(sums, counts)), task.loss.metrics(sums, counts, held_out=False)

        self.scaler.unscale_(self.optimizer)
        if len(self._groups) > 1:
            for name, parameters in self._groups.items():
                gradients = [p.grad for p in parameters if p.grad is not None]
                metrics[f"grad_norm/{name}"] = float(torch.nn.utils.get_total_norm(gradients))
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, self.spec.max_grad_norm or math.inf))
        finite = math.isfinite(norm) and math.isfinite(loss)
        if finite:
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group["rate_multiplier"]
            self.optimizer.step()
        self.scaler.update()
        self.meter.sample()
        self.optimizer.zero_grad()
        return StepResult(loss, norm, sum(map(task.batching.length, examples)), not finite, metrics)

    def evaluate(self, numbers: Sequence[int], check_stop: Callable[[], None]) -> Metrics:
        """Return the `loss` and the task's other metrics on the numbered examples, with their `INTERVALS`."""
        loss, groups = self.task.loss, []
        loss.survey(numbers, partial(self.sum_over, check_stop=check_stop))
        for group in random_groups(numbers):
            counts = Counter[str]()
            for chunk in _chunks(group):
                counts.update(loss.counts(self.task.batching.examples(chunk)))
            groups.append((self.sum_over(group, lambda batch: loss.sums(batch, None), check_stop), counts))

        def metrics_of(some: list[tuple[Sums, Counter[str]]]) -> tuple[Metrics, Counter[str]]:
            sums, counts = Sums(), Counter[str]()
            for own_sums, own_counts in some:
                _add(sums, own_sums)
                counts.update(own_counts)
            others = loss.metrics(sums, counts, held_out=True)
            return {"loss": float(self._total_loss(sums, counts)), **others}, counts

        whole, counts = metrics_of(groups)
        others = [groups[:left_out] + groups[left_out + 1 :] for left_out in range(len(groups))]
        replicates = [metrics_of(some)[0] for some in others if some]
        return whole | {INTERVALS: intervals(whole, replicates, counts, len(numbers))}

    @torch.no_grad()
    def sum_over(
        self, numbers: Sequence[int], work: Callable[[list[Any]], Sums], check_stop: Callable[[], None]
    ) -> Sums:
        """Run `work` on each micro-batch of the numbered examples, and add up the results of all ranks."""
        total: Sums = {}
        for chunk in _chunks(numbers):
            examples = self.task.batching.examples(chunk)
            own = self._run_until_it_fits(
                examples, lambda micro_batch, is_real: work(micro_batch), check_stop
            )
            _add(total, self._sum_over_ranks(own))
        return total

    def _total_loss(self, sums: Sums, counts: Mapping[str, int]) -> torch.Tensor:
        terms = [
            weight * sums[name] / max(1, counts[name]) for name, weight in self.task.loss.weights.items()
        ]
        return torch.stack(terms).sum()

    def _sum_over_ranks(self, own: Sums) -> Sums:
        total: Sums = {}
        for sums in self.ranks.all_gather({name: value.cpu() for name, value in own.items()}):
            _add(total, sums)
        return total

    def _run_until_it_fits(
        self, examples: list[Any], work: MicroBatchWork, check_stop: Callable[[], None]
    ) -> Sums:
        """Start again with a smaller plan whenever memory runs out. The result is the same."""
        attempt = partial(self._run_micro_batches, examples, work, check_stop)
        while (result := self.ranks.unless_out_of_memory(attempt)) is None:
            self.optimizer.zero_grad()
            self.meter.release()
            self.plan = self._plan_with_less_memory()
            self.task.memory.apply(self.plan.savings)
            self.recoveries += 1
            log.warning("%s What is learnt does not change.", self.plan.reason)
        return result

    def _run_micro_batches(
        self, examples: list[Any], work: MicroBatchWork, check_stop: Callable[[], None]
    ) -> Sums:
        """Run this rank's share of the examples, and return its sums."""
        batching, total = self.task.batching, Sums()
        self.optimizer.zero_grad()
        own = self.ranks.own_examples(examples, batching.length)
        micro_batches = split_into_micro_batches(batching, own, self.plan.micro_batch_tokens) if own else []
        with self.task.loss.unchanged_weights():
            for number in range(int(self.ranks.all_reduce_max(len(micro_batches)))):
                is_real = number < len(micro_batches)
                micro_batch = (
                    micro_batches[number] if is_real else [batching.shortened(examples[0], _FILLER_TOKENS)]
                )
                self._last_micro_batch = micro_batch
                check_stop()
                sums = self.meter.within_limit(partial(_detached_sums, work, micro_batch, is_real))
                _add(total, sums if is_real else {})
        return total

    def _plan_with_less_memory(self) -> Plan:
        """Return the next plan to try: smaller micro-batches first, and then the savings that cost time."""
        task, plan, failed = self.task, self.plan, self._last_micro_batch
        own = (task.batching.cost(failed), len(failed)) if self.ranks.was_out_of_memory else None
        tokens, examples = min(filter(None, self.ranks.all_gather(own)))
        ran_out, layers = f"Memory ran out in a micro-batch of {tokens} tokens, so", task.memory.layers
        if examples > 1:
            half = tokens // 2
            return replace(plan, micro_batch_tokens=half, reason=f"{ran_out} they now have at most {half}.")
        if self.meter.stop_keeping_freed_memory():
            return replace(plan, reason=f"{ran_out} freed memory now goes back to the system at once.")
        if self.spec.use_gradient_checkpointing == "auto" and plan.checkpointed_layers < layers:
            more = min(layers, plan.checkpointed_layers + math.ceil(layers / 4))
            return replace(
                plan, checkpointed_layers=more, reason=f"{ran_out} {more} layers are now checkpointed."
            )
        if savings := self._next_savings():
            reason = f"{ran_out} all layers are checkpointed, and {savings.beyond_checkpointing()}."
            return replace(plan.with_savings(savings), reason=reason)
        needed = self.meter.used() + task.memory.estimate(failed, traced=False).peak(layers)
        why, fixes = f"for one example of {tokens} tokens", [f"lower {self.spec.size_setting()}"]
        raise insufficient_memory(self.spec, self.meter, needed, why, fixes, fp32=task.dtype == torch.float32)

    def _next_savings(self) -> MemorySavings | None:
        """Return the first unused saving beyond checkpointing that every rank can take."""
        now, task = self.plan.savings, self.task
        possible = task.memory.further_savings(task.batching.longest(1)) if now.checkpointed_layers else []
        for each in min(self.ranks.all_gather(possible), key=len):
            combined = MemorySavings(
                checkpointed_layers=task.memory.layers,
                offload_activations=now.offload_activations or each.offload_activations,
                tiled_mlp=now.tiled_mlp or each.tiled_mlp,
            )
            if combined != now:
                return combined
        return None


def _chunks(numbers: Sequence[int]) -> list[Sequence[int]]:
    return [
        numbers[i : i + _EXAMPLES_LOADED_AT_ONCE] for i in range(0, len(numbers), _EXAMPLES_LOADED_AT_ONCE)
    ]


def _detached_sums(work: MicroBatchWork, micro_batch: list[Any], is_real: bool) -> Sums:
    return {name: value.detach() for name, value in work(micro_batch, is_real).items()}


def _add(total: Sums, sums: Sums) -> None:
    total.update({name: total.get(name, 0) + value for name, value in sums.items()})
