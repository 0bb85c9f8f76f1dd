"""One optimiser step or one evaluation, in as many micro-batches as memory requires."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.intervals import intervals, random_groups, without_each
from loraworks.engine.micro_batches import split_into_micro_batches
from loraworks.engine.optimizers import build_optimizer
from loraworks.engine.sampling import Sampler, sample_groups
from loraworks.engine.task import Sums, Task
from loraworks.formats.checkpoint import INTERVALS
from loraworks.formats.graded_answers import GradedGroup
from loraworks.formats.plan import MemorySavings, Plan
from loraworks.formats.stored import Metrics
from loraworks.memory.insufficient import insufficient_memory, no_room_to_sample
from loraworks.spec import ResolvedSpec
from loraworks.system.sizes import format_size

log = logging.getLogger(__name__)

T = TypeVar("T")

_EXAMPLES_LOADED_AT_ONCE = 128  # in an evaluation, or while sampling
_GROUPS_GRADED_AT_ONCE = 16  # a stop waits for that many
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
    answers: GradedGroup | None = None  # a few of those that were sampled, if any were


class StepRunner:
    """Owns the optimiser. If memory runs out, it changes the plan and does the same step again.

    Its methods call `check_stop` before each micro-batch and each sampled token. It may raise, with no weight
    changed.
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
        task, sampled, answers = self.task, Metrics(), None
        if sampler := task.sampler:
            groups = self._graded_groups(sampler, numbers, step, check_stop)
            examples, sampled = sampler.examples(groups), sampler.metrics(groups, held_out=False)
            answers = sampler.to_read(groups, step)
        else:
            examples = task.batching.step_examples(numbers, step)
        counts = task.loss.counts(examples)
        task.loss.survey(numbers, partial(self.sum_over, check_stop=check_stop))

        def forward_and_backward(micro_batch: list[Any], is_real: bool) -> Sums:
            sums = task.loss.sums(micro_batch, step)
            self.meter.sample()
            self.scaler.scale(self._total_loss(sums, counts) * is_real).backward()
            return sums

        if useful := list(filter(task.loss.learns_from, examples)):
            own = self._run_until_it_fits(useful, forward_and_backward, check_stop)
            # Each rank has divided by the whole step's counts, so their gradients are added, not averaged.
            self.ranks.sum_gradients(self._parameters)
            sums = self._sum_over_ranks(own)
        else:
            sums = self._zero_gradient()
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
        tokens = sum(map(task.batching.length, examples))
        return StepResult(loss, norm, tokens, not finite, metrics | sampled, answers)

    def _zero_gradient(self) -> Sums:
        """Stand in for a backward pass of zero loss. AdamW's momentum still moves the weights after one."""
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        self.scaler.scale(torch.zeros((), device=self.meter.device))  # its first use sets it up
        return dict.fromkeys(self.task.loss.weights, torch.zeros(()))

    def evaluate(self, numbers: Sequence[int], check_stop: Callable[[], None]) -> Metrics:
        """Return the `loss` and the task's other metrics on the numbered examples, with their `INTERVALS`."""
        if sampler := self.task.sampler:
            return self._evaluate_reward(sampler, numbers, check_stop)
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
        replicates = [metrics_of(some)[0] for some in without_each(groups)]
        return whole | {INTERVALS: intervals(whole, replicates, counts, len(numbers))}

    def _evaluate_reward(
        self, sampler: Sampler, numbers: Sequence[int], check_stop: Callable[[], None]
    ) -> Metrics:
        """The `loss` is minus the reward, so that whatever looks for the lowest loss finds the best step."""
        graded = dict(zip(numbers, self._graded_groups(sampler, numbers, None, check_stop), strict=True))

        def metrics_of(parts: Sequence[Sequence[int]]) -> Metrics:
            metrics = sampler.metrics([graded[number] for part in parts for number in part], held_out=True)
            return {"loss": 0 - metrics["reward"], **metrics}

        whole, replicates = metrics_of([numbers]), list(map(metrics_of, without_each(random_groups(numbers))))
        found = intervals(whole, replicates, {}, len(numbers))
        if "reward" in found:
            found["loss"] = [0 - end for end in reversed(found["reward"])]
        return whole | {INTERVALS: found}

    def _graded_groups(
        self, sampler: Sampler, numbers: Sequence[int], step: int | None, check_stop: Callable[[], None]
    ) -> list[Any]:
        """Sample answers to the numbered prompts, and grade them. Every rank gets them all."""

        def sample(prompts: Sequence[int]) -> list[Any]:
            cache_bytes = self.plan.kv_cache_bytes or sampler.cache_sizes(len(prompts)).wanted
            return sample_groups(sampler, prompts, step, cache_bytes, self.meter, self.ranks, check_stop)

        graded, smaller_cache = [], partial(self._plan_with_smaller_cache, sampler)
        poll = check_stop if self.ranks.size == 1 else lambda: None  # all ranks must call it, or none
        for prompts in _chunks(numbers, _EXAMPLES_LOADED_AT_ONCE * self.ranks.size):
            groups = self._until_it_fits(partial(sample, prompts), smaller_cache)
            for some in _chunks(groups, _GROUPS_GRADED_AT_ONCE):
                check_stop()
                # One rank grades, so that all have the same rewards and the grader's failures have one count.
                graded += self.ranks.broadcast(partial(sampler.graded, list(some), poll))
        return graded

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
        attempt = partial(self._run_micro_batches, examples, work, check_stop)
        return self._until_it_fits(attempt, self._plan_with_less_memory)

    def _until_it_fits(self, attempt: Callable[[], T], smaller_plan: Callable[[], Plan]) -> T:
        """Start again with a smaller plan whenever memory runs out. The result is the same."""
        while (result := self.ranks.unless_out_of_memory(attempt)) is None:
            self.optimizer.zero_grad()
            self.meter.release()
            self.plan = smaller_plan()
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
        own = self._own_examples(examples)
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

    def _own_examples(self, examples: list[Any]) -> list[Any]:
        """Return this rank's share. Bundles are broken up only if a rank would otherwise have nothing."""
        batching = self.task.batching
        if len(bundles := batching.bundles(examples)) < self.ranks.size:
            return self.ranks.own_examples(examples, batching.length)
        own = self.ranks.own_examples(bundles, lambda bundle: sum(map(batching.length, bundle)))
        return [example for bundle in own for example in bundle]

    def _plan_with_smaller_cache(self, sampler: Sampler) -> Plan:
        """Return the next plan to try after sampling has run out of memory: fewer answers at once."""
        plan, least, ran_out = self.plan, sampler.cache_sizes(1).least, "Memory ran out while sampling, so"
        if (plan.kv_cache_bytes or 0) > least:
            half = max(least, (plan.kv_cache_bytes or 0) // 2)
            reason = f"{ran_out} the key-value cache now has at most {format_size(half)}."
            return replace(plan, kv_cache_bytes=half, reason=reason)
        if self.meter.stop_keeping_freed_memory():
            return replace(plan, reason=f"{ran_out} freed memory now goes back to the system at once.")
        raise no_room_to_sample(self.spec, self.meter, self.meter.used() + least, self.task.dtype)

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


def _chunks(items: Sequence[T], size: int = _EXAMPLES_LOADED_AT_ONCE) -> list[Sequence[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _detached_sums(work: MicroBatchWork, micro_batch: list[Any], is_real: bool) -> Sums:
    return {name: value.detach() for name, value in work(micro_batch, is_real).items()}


def _add(total: Sums, sums: Sums) -> None:
    total.update({name: total.get(name, 0) + value for name, value in sums.items()})
