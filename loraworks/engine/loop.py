"""The training loop, which every task uses."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loraworks.data.sampling.order import ExampleOrder
from loraworks.engine.checkpoints import Checkpoint, Checkpoints
from loraworks.engine.optimizers import learning_rate, optimizer_state, restore_optimizer
from loraworks.engine.step import StepRunner
from loraworks.errors import TrainingError
from loraworks.formats import outputs
from loraworks.formats.checkpoint import INTERVALS, CheckpointState, RunIdentity, TrainingState
from loraworks.formats.graded_answers import keep_steps_up_to
from loraworks.formats.plan import Plan
from loraworks.formats.stored import Metrics
from loraworks.ipc.progress import ProgressReporter, Stopped
from loraworks.system.sizes import format_size

log = logging.getLogger(__name__)

# fp16's loss scale may need 16 halvings before gradients are finite.
_MAX_SKIPS_IN_A_ROW = 20
_NEAR_THE_LIMIT = 0.95  # the share of the memory budget above which the user is warned
# A run stops once it has sampled this many answers, or taken this many steps, with no reward to learn from.
_ANSWERS_WITHOUT_SIGNAL, _STEPS_WITHOUT_SIGNAL = 512, 25
_PRECOMPUTED = "prepared"  # the name under which a checkpoint stores the result of `Loss.precompute`


@dataclass(frozen=True)
class LoopResult:
    state: TrainingState
    plan: Plan  # the last one, since running out of memory changes it
    out_of_memory_recoveries: int


@dataclass
class Baseline:
    """What is computed from the untrained model. Runs that start from the same one can share it."""

    precomputed: dict[str, torch.Tensor] = field(default_factory=dict)
    held_out: Metrics | None = None


class TrainingLoop:
    """Takes a run's steps, and between them evaluates, logs, samples and writes checkpoints."""

    def __init__(
        self,
        runner: StepRunner,
        *,
        order: ExampleOrder,
        held_out: Sequence[int],
        output: Path,
        identity: RunIdentity,
        progress: ProgressReporter,
        extra_evaluations: Collection[int] = (),
    ) -> None:
        """The held-out loss of the steps in `extra_evaluations` goes only to `progress`, for a sweep."""
        self._extra_evaluations = extra_evaluations
        self._runner, self._order, self._held_out = runner, order, held_out
        self._output, self._identity, self._progress = output, identity, progress
        self._spec, self._task = runner.spec, runner.task
        self._meter, self._ranks = runner.meter, runner.ranks
        self._judged_by = "reward" if self._task.sampler else "loss"  # the metric that the log shows
        self._state, self._checkpoints = TrainingState(), Checkpoints(output)
        self._precomputed: dict[str, torch.Tensor] = {}
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._skips_in_a_row, self._warned_of_memory = 0, False
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)  # each step's tokens and seconds

    def start(self, checkpoint: Checkpoint | None, baseline: Baseline) -> None:
        """Restore the checkpoint, or else sample the untrained model and fill in what `baseline` lacks."""
        if self._ranks.is_main:
            with outputs.published(self._output / outputs.METRICS) as path:
                path.write_bytes((checkpoint.folder / outputs.METRICS).read_bytes() if checkpoint else b"")
            if self._task.sampler:
                keep_steps_up_to(checkpoint.state.totals.step if checkpoint else 0, self._output)
        sum_over = partial(self._runner.sum_over, check_stop=self._progress.update)
        self._precomputed = self._task.loss.precompute(
            lambda: [*self._order.all_examples().tolist(), *self._held_out],
            sum_over,
            checkpoint.tensors(_PRECOMPUTED) if checkpoint else baseline.precomputed,
        )
        if checkpoint:
            self._restore(checkpoint)
            state = self._state
            log.info("Going on from the checkpoint of step %d.", state.step)
            ends_here = state.step == self._order.total_steps and not state.unrecorded
            if self._held_out and ends_here and state.evaluated_step < state.step:
                self._evaluate(state.step)  # the run may have been shortened to end here
        else:
            baseline.precomputed = self._precomputed
            if self._held_out:
                self._progress.update(phase="evaluating")
                before = baseline.held_out or self._runner.evaluate(self._held_out, self._progress.update)
                self._state.before = self._state.latest = baseline.held_out = before
                log.info("Before training: held-out %s %.4f.", self._judged_by, before[self._judged_by])
            self._sample(0)
            if self._task.initialize:
                self._task.initialize(sum_over, self._ranks)
        self._report_progress()

    def run(self, on_step: Callable[[Metrics], None]) -> LoopResult:
        """Train to the last step, and pass each step's metrics to `on_step`."""
        spec, state, last = self._spec, self._state, self._order.total_steps
        while state.unrecorded or (state.step < last and not self._stops_early()):
            try:
                state.unrecorded = state.unrecorded or self._step(state.step + 1)
                metrics = state.unrecorded | self._evaluate_if_due(state.step)
            except Stopped:  # never raised during an update, so the weights are those of `state.step`
                self._save()
                raise
            step, state.unrecorded = state.step, None
            self._record(metrics)
            on_step(metrics)
            self._sample(step)
            overdue = self._ranks.all_reduce_max(time.monotonic() - self._saved_at) >= spec.save_seconds
            if overdue or step % spec.save_steps == 0 or step == state.best_step:
                self._save()
        self._save()
        return LoopResult(replace(state), self._runner.plan, self._runner.recoveries)

    def _stops_early(self) -> bool:
        if self._has_no_signal():
            log.warning(
                "The run stops at step %d: no answers to one prompt have ever differed in reward.",
                self._state.step,
            )
            return True
        rule = self._spec.early_stopping
        return rule is not None and self._state.stale_evaluations >= rule.patience

    def _has_no_signal(self) -> bool:
        state, sampler = self._state, self._task.sampler
        if not sampler or state.rewards_have_differed:
            return False
        answers = state.step * self._order.per_step * sampler.answers_per_prompt
        return answers >= _ANSWERS_WITHOUT_SIGNAL or state.step >= _STEPS_WITHOUT_SIGNAL

    def _step(self, step: int) -> Metrics:
        state, rate = self._state, learning_rate(self._spec, step, self._order.total_steps)
        self._meter.reset_peak()
        started = time.perf_counter()
        result = self._runner.step(self._order.examples(step).tolist(), step, rate, self._progress.update)
        seconds, memory = time.perf_counter() - started, int(self._ranks.all_reduce_max(self._meter.peak()))

        state.step, state.loss = step, result.loss
        state.tokens += result.tokens
        state.step_seconds += seconds
        state.skipped_steps += result.skipped
        if result.answers:
            state.rewards_have_differed |= result.metrics["no_signal_share"] < 1
            self._append(outputs.GRADED_ANSWERS, result.answers.model_dump())
        self._recent.append((result.tokens, seconds))
        self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
        if result.skipped:
            self._note_skipped_step(step, result.loss)
        if memory > self._meter.budget * _NEAR_THE_LIMIT and not self._warned_of_memory:
            self._warned_of_memory = True
            budget = self._meter.describe_budget()
            log.warning("Memory is near the limit: %s is in use, and %s.", format_size(memory), budget)
        return {
            "step": step,
            "epoch": self._epoch(),
            "loss": result.loss,
            "learning_rate": rate,
            "grad_norm": result.grad_norm,
            "tokens": result.tokens,
            "seconds": seconds,
            "memory_bytes": memory,
            **result.metrics,
        } | ({"skipped": True} if result.skipped else {})

    def _note_skipped_step(self, step: int, loss: float) -> None:
        log.warning("Step %d was skipped: its loss or gradients are not finite.", step)
        nothing_to_export = not math.isfinite(loss) or self._state.skipped_steps == step
        is_last = step == self._order.total_steps
        if self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW or (is_last and nothing_to_export):
            kept = f"The checkpoint of step {self._saved_step} is kept. " if self._saved_step else ""
            precision = ", or set mixed_precision to bf16 or no" * (self._spec.mixed_precision == "fp16")
            raise TrainingError(
                "The loss or its gradients have been NaN or infinite since step "
                f"{step - self._skips_in_a_row + 1}. "
                f"{kept}Lower learning_rate{precision}."
            )

    def _evaluate_if_due(self, step: int) -> Metrics:
        if self._held_out and (step % self._spec.eval_steps == 0 or step == self._order.total_steps):
            return self._evaluate(step)
        if step in self._extra_evaluations:
            self._measure(step)
        return {}

    def _measure(self, step: int) -> Metrics:
        # A pause waits for a held-out loss, but not for held-out answers, which take far longer to sample.
        state, update = self._state, self._progress.update
        check_stop = update if self._task.sampler else partial(update, stop_on=("cancel",))
        check_stop(phase="evaluating")
        state.latest = metrics = self._runner.evaluate(self._held_out, check_stop)
        state.evaluated_step = step
        return metrics

    def _evaluate(self, step: int) -> Metrics:
        state, metrics = self._state, self._measure(step)
        loss = math.inf if self._skips_in_a_row else metrics["loss"]
        if loss < (state.best["loss"] if state.best else math.inf):
            state.best, state.best_step = metrics, step
        min_delta = self._spec.early_stopping.min_delta if self._spec.early_stopping else 0
        if loss < (math.inf if state.last_improvement is None else state.last_improvement - min_delta):
            state.stale_evaluations, state.last_improvement = 0, loss
        else:
            state.stale_evaluations += 1
        return {f"eval_{name}": value for name, value in metrics.items() if name != INTERVALS}

    def _sample(self, step: int) -> None:
        """Save the step's samples. A pause waits for them, so that a resumed run lacks none."""
        every = self._spec.sample_steps
        if self._task.sample and every != "auto" and every and step % every == 0:
            check_stop = partial(self._progress.update, stop_on=("cancel",), phase="sampling")
            self._task.sample(step, self._output if self._ranks.is_main else None, check_stop)
            self._report_progress()

    def _record(self, metrics: Metrics) -> None:
        step, last = metrics["step"], self._order.total_steps
        self._append(outputs.METRICS, metrics)
        if "eval_loss" in metrics or step % max(1, last // 200) == 0:
            name = self._judged_by
            held_out = f", held-out {name} {metrics[f'eval_{name}']:.4f}" if "eval_loss" in metrics else ""
            log.debug("Step %d of %d: %s %.4f%s.", step, last, name, metrics[name], held_out)
        self._report_progress(memory_bytes=metrics["memory_bytes"], current_reward=metrics.get("reward"))

    def _append(self, name: str, line: Metrics) -> None:
        if self._ranks.is_main:
            with (self._output / name).open("a") as file:
                file.write(outputs.to_json(line) + "\n")

    def _epoch(self) -> int:
        return math.ceil(self._state.step / self._order.steps_per_epoch)

    def _report_progress(self, **more: Any) -> None:
        state, last = self._state, self._order.total_steps
        if self._recent:
            tokens, seconds = map(sum, zip(*self._recent, strict=True))
            more |= {
                "tokens_per_second": tokens / seconds,
                "eta_seconds": seconds / len(self._recent) * (last - state.step),
            }
        self._progress.update(
            stop_on=(),  # a stop waits for the next micro-batch, where a checkpoint is written
            phase="training",
            progress=state.step / last,
            current_epoch=self._epoch(),
            current_step=state.step,
            tokens=state.tokens,
            current_loss=state.loss,
            eval_loss=state.latest and state.latest["loss"],
            eval_step=state.evaluated_step if state.latest else None,
            **more,
        )

    def _save(self) -> None:
        state, runner = self._state, self._runner
        if state.step == self._saved_step or not math.isfinite(state.loss or 0):
            return  # weights whose loss is NaN must not push a good checkpoint out
        peak = int(self._ranks.all_reduce_max(self._meter.job_peak()))
        state.peak_memory_bytes = max(state.peak_memory_bytes, peak)
        if self._ranks.is_main:  # even FSDP leaves every rank with a full copy of the trained tensors
            stored = CheckpointState(
                **dict(self._identity),
                totals=state,
                plan=runner.plan,
                recoveries=runner.recoveries,
                scaler=runner.scaler.state_dict(),
            )
            tensors = {
                outputs.CHECKPOINT_WEIGHTS: self._task.trained_tensors(),
                "optimizer": optimizer_state(runner.optimizer, self._task.parameters),
                "random": {"torch": torch.get_rng_state()},
                _PRECOMPUTED: self._precomputed,
            }
            self._checkpoints.save(stored, tensors)
            self._checkpoints.prune(self._spec.save_total_limit, state.best_step)
        self._saved_step, self._saved_at = state.step, time.monotonic()
        log.debug("Saved the checkpoint of step %d.", state.step)

    def _restore(self, checkpoint: Checkpoint) -> None:
        runner, stored = self._runner, checkpoint.state
        checkpoint.load_weights(self._task)
        moments = self._task.upgrade_checkpoint(checkpoint.tensors("optimizer"))
        restore_optimizer(runner.optimizer, self._task.parameters, moments)
        torch.set_rng_state(checkpoint.tensors("random")["torch"].clone())
        if stored.scaler:
            runner.scaler.load_state_dict(stored.scaler)
        runner.recoveries = stored.recoveries
        self._state, self._saved_step = replace(stored.totals), stored.totals.step
