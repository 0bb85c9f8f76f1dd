"""The one training loop."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loraworks import outputs
from loraworks.data.order import Order
from loraworks.engine.checkpoints import Checkpoint, Checkpoints
from loraworks.engine.optimizers import learning_rate, optimizer_state, restore_optimizer
from loraworks.engine.reporting import Reporting, Stopped
from loraworks.engine.stepper import Stepper
from loraworks.engine.task import Task
from loraworks.errors import TrainingError
from loraworks.memory.meters import Meter
from loraworks.ranks.group import Ranks
from loraworks.sizes import format_size
from loraworks.spec import Spec

log = logging.getLogger(__name__)

# fp16's loss scale may need 16 halvings before gradients are finite.
_SKIPS_IN_A_ROW = 20
_NEAR_THE_LIMIT = 0.95


@dataclass
class Totals:
    """What a run has done so far, over all its attempts."""

    step: int = 0
    tokens: int = 0
    step_seconds: float = 0.0
    skipped_steps: int = 0
    peak_memory_bytes: int = 0
    loss: float | None = None
    # Held-out `loss`, and the task's measures.
    before: dict[str, Any] | None = None
    latest: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    best_step: int | None = None
    evaluated_step: int = 0
    stale_evaluations: int = 0  # in a row, that have not improved by `min_delta` on
    last_improvement: float | None = None


@dataclass
class Loop:
    spec: Spec  # settled: no `auto` is left in its schedule
    task: Task
    stepper: Stepper
    order: Order
    held_out: Sequence[int]
    meter: Meter
    ranks: Ranks
    reporting: Reporting
    output: Path
    identity: dict[str, Any]  # stored with each checkpoint, for whoever resumes it
    tracking: Callable[[], AbstractContextManager[Callable[[dict[str, Any]], None]]]

    def __post_init__(self) -> None:
        self.totals = Totals()
        self._checkpoints = Checkpoints(self.output)
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._skips_in_a_row, self._warned = 0, False
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)

    def run(self, start: Checkpoint | None) -> Totals:
        self._begin(start)
        totals, last = self.totals, self.order.total_steps
        with self.tracking() as track:
            while totals.step < last and not self._stops_early():
                step = totals.step + 1
                try:
                    line = self._step(step)
                except Stopped:  # between passes, so the weights are still those of the step before
                    self._save()
                    raise
                if len(self.held_out) and (step % int(self.spec.eval_steps) == 0 or step == last):
                    line |= self._evaluate(step)
                self._record(line)
                track(line)
                self._sample(step)
                overdue = self.ranks.most(time.monotonic() - self._saved_at) >= self.spec.save_seconds
                if overdue or step % self.spec.save_steps == 0 or step == totals.best_step:
                    self._save()
        self._save()
        return totals

    def _stops_early(self) -> bool:
        rule = self.spec.early_stopping
        return rule is not None and self.totals.stale_evaluations >= rule.patience

    def _begin(self, start: Checkpoint | None) -> None:
        if self.ranks.first:
            with outputs.published(self.output / outputs.METRICS) as path:
                path.write_bytes((start.folder / outputs.METRICS).read_bytes() if start else b"")
        self._prepared = self.task.prepare(
            lambda: [*self.order.all_examples().tolist(), *self.held_out],
            partial(self.stepper.summing, between=self.reporting.update),
            start.tensors("prepared") if start else {},
        )
        if start:
            self._restore(start)
            log.info("Going on from the checkpoint of step %d.", self.totals.step)
            if len(self.held_out) and self.totals.evaluated_step < self.totals.step == self.order.total_steps:
                self._evaluate(self.totals.step)  # the run may have been shortened to end here
        elif len(self.held_out):
            self.reporting.update(phase="evaluating")
            self.totals.before = self.totals.latest = self.stepper.evaluate(
                self.held_out, self.reporting.update
            )
            log.info("Before training: held-out loss %.4f.", self.totals.before["loss"])
        if not start:
            self._sample(0)
        self._report()

    def _sample(self, step: int) -> None:
        """Before the step's checkpoint is written, and a pause waits for it, so a resumed run lacks none."""
        if (every := self.spec.sample_steps) != "auto" and every and step % every == 0:
            between = partial(self.reporting.update, ("cancel",), phase="sampling")
            self.task.sample(step, self.output if self.ranks.first else None, between)
            self._report()

    def _step(self, step: int) -> dict[str, Any]:
        totals, rate = self.totals, learning_rate(self.spec, step, self.order.total_steps)
        self.meter.mark()
        started = time.perf_counter()
        result = self.stepper.step(self.order.examples(step).tolist(), step, rate, self.reporting.update)
        seconds, memory = time.perf_counter() - started, int(self.ranks.most(self.meter.peak()))

        totals.step, totals.loss = step, result.loss
        totals.tokens += result.tokens
        totals.step_seconds += seconds
        totals.skipped_steps += result.skipped
        self._recent.append((result.tokens, seconds))
        self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
        if result.skipped:
            self._note_skip(step, result.loss)
        if memory > self.meter.budget * _NEAR_THE_LIMIT and not self._warned:
            self._warned = True
            log.warning(
                "Memory is near the limit: %s is in use, and %s.",
                format_size(memory),
                self.meter.describe_budget(),
            )
        return {
            "step": step,
            "epoch": self._epoch(),
            "loss": result.loss,
            "learning_rate": rate,
            "grad_norm": result.grad_norm,
            "tokens": result.tokens,
            "seconds": seconds,
            "memory_bytes": memory,
            **result.measures,
        } | ({"skipped": True} if result.skipped else {})

    def _note_skip(self, step: int, loss: float) -> None:
        log.warning("Step %d was skipped: its loss or gradients are not finite.", step)
        nothing_to_export = not math.isfinite(loss) or self.totals.skipped_steps == step
        if self._skips_in_a_row >= _SKIPS_IN_A_ROW or (step == self.order.total_steps and nothing_to_export):
            kept = f"The checkpoint of step {self._saved_step} is kept. " if self._saved_step else ""
            raise TrainingError(
                "The loss or its gradients have been NaN or infinite since step "
                f"{step - self._skips_in_a_row + 1}. "
                f"{kept}Lower learning_rate, or set mixed_precision to bf16 or no."
            )

    def _evaluate(self, step: int) -> dict[str, Any]:
        # The result belongs on this step's line, so a pause waits for it.
        self.reporting.update(("cancel",), phase="evaluating")
        totals = self.totals
        totals.latest = found = self.stepper.evaluate(
            self.held_out, lambda: self.reporting.update(("cancel",))
        )
        totals.evaluated_step = step
        loss = math.inf if self._skips_in_a_row else found["loss"]
        if loss < (totals.best["loss"] if totals.best else math.inf):
            totals.best, totals.best_step = found, step
        least = self.spec.early_stopping.min_delta if self.spec.early_stopping else 0
        if loss < (math.inf if totals.last_improvement is None else totals.last_improvement - least):
            totals.stale_evaluations, totals.last_improvement = 0, loss
        else:
            totals.stale_evaluations += 1
        return {f"eval_{name}": value for name, value in found.items()}

    def _record(self, line: dict[str, Any]) -> None:
        if self.ranks.first:
            with (self.output / outputs.METRICS).open("a") as metrics:
                metrics.write(outputs.to_json(line) + "\n")
        if "eval_loss" in line or line["step"] % max(1, self.order.total_steps // 200) == 0:
            held_out = f", held-out loss {line['eval_loss']:.4f}" if "eval_loss" in line else ""
            log.debug(
                "Step %d of %d: loss %.4f%s.", line["step"], self.order.total_steps, line["loss"], held_out
            )
        self._report(memory_bytes=line["memory_bytes"])

    def _epoch(self) -> int:
        return math.ceil(self.totals.step / self.order.steps_per_epoch)

    def _report(self, **more: Any) -> None:
        totals, last = self.totals, self.order.total_steps
        if self._recent:
            tokens, seconds = map(sum, zip(*self._recent, strict=True))
            more |= {
                "tokens_per_second": tokens / seconds,
                "eta_seconds": seconds / len(self._recent) * (last - totals.step),
            }
        self.reporting.update(
            (),  # a stop is obeyed before the next pass, where it is checkpointed
            phase="training",
            progress=totals.step / last,
            current_epoch=self._epoch(),
            current_step=totals.step,
            current_loss=totals.loss,
            eval_loss=totals.latest and totals.latest["loss"],
            **more,
        )

    def _save(self) -> None:
        totals, stepper = self.totals, self.stepper
        if totals.step == self._saved_step or not math.isfinite(totals.loss or 0):
            return  # weights whose loss is NaN must not push a good checkpoint out
        totals.peak_memory_bytes = max(totals.peak_memory_bytes, int(self.ranks.most(self.meter.highest())))
        state = self.identity | {
            "totals": asdict(totals),
            "plan": asdict(stepper.plan),
            "recoveries": stepper.recoveries,
            "scaler": stepper.scaler.state_dict(),
        }
        tensors: dict[str, Any] = {
            outputs.CHECKPOINT_WEIGHTS: self.task.parameters | self.task.buffers(),
            "optimizer": optimizer_state(stepper.optimizer, self.task.parameters),
            "random": {"torch": torch.get_rng_state()},
            "prepared": self._prepared,
        }
        if self.ranks.first:  # what is trained is whole, and the same, on every rank
            self._checkpoints.save(totals.step, state, tensors)
            self._checkpoints.prune(self.spec.save_total_limit, totals.best_step)
        self._saved_step, self._saved_at = totals.step, time.monotonic()
        log.debug("Saved the checkpoint of step %d.", totals.step)

    def _restore(self, start: Checkpoint) -> None:
        stepper = self.stepper
        start.load_weights(self.task.parameters | self.task.buffers())
        restore_optimizer(stepper.optimizer, self.task.parameters, start.tensors("optimizer"))
        torch.set_rng_state(start.tensors("random")["torch"].clone())
        if start.state["scaler"]:
            stepper.scaler.load_state_dict(start.state["scaler"])
        stepper.recoveries = start.state["recoveries"]
        self.totals = Totals(**start.state["totals"])
        self._saved_step = self.totals.step
