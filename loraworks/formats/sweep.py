"""`sweep.json`, and the trials that it and the service's sweeps list."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from loraworks.formats.stored import Document

FORMAT = 1
FILE = "sweep.json"
NO_FINITE_LOSS = "Its held-out loss is not finite."

Curve = list[tuple[float, float]]  # held-out losses, each after the share of the run's steps that were done
RUNGS = (1 / 10, 1 / 3)  # the shares of its steps at which a trial waits to be compared with the others
LAST_PRUNED_SHARE = 0.9  # stopping a trial later would save too little
_POINTS_APART = 0.04  # so that a curve stays short however often the run evaluates


class Trial(Document):
    """One run of a sweep."""

    number: int  # from 1
    settings: dict[str, Any]  # those that are varied; empty until a run has resolved `learning_rate: auto`
    status: Literal["queued", "running", "paused", "completed", "pruned", "failed", "cancelled"]
    eval_loss: float | None = None  # of the exported result, or else the last that was measured
    curve: Curve = Field(default_factory=list)
    next_rung: int = len(RUNGS)  # the index in `RUNGS` of the first that it has not been promoted from
    error_message: str | None = None
    data_fingerprint: str | None = None  # once its run has prepared the data
    project_id: str | None = None  # in a service, for as long as the project exists
    output: str | None = None  # without a service, its folder within the sweep's

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running", "paused")

    @property
    def is_waiting(self) -> bool:
        """Whether it has reached its next rung, and must not go on until it is promoted."""
        if self.has_ended or self.next_rung == len(RUNGS) or not self.curve:
            return False
        return RUNGS[self.next_rung] <= self.curve[-1][0] <= LAST_PRUNED_SHARE


class SweepReport(Document):
    format_version: int = FORMAT
    sweep: dict[str, Any]  # the resolved `SweepSpec`
    trials: list[Trial]
    best: Trial | None


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    """Return the completed trial with the lowest held-out loss. No evaluation's score plays a part."""
    completed = (trial for trial in trials if trial.status == "completed")
    return min(completed, key=lambda trial: trial.eval_loss or 0, default=None)


def note_on_range(trials: Sequence[Trial]) -> str | None:
    """Return a warning if the best trial's learning rate is at an end of those that were tried."""
    given = (trial.settings.get("learning_rate") for trial in trials)
    rates, best = {rate for rate in given if isinstance(rate, int | float)}, best_trial(trials)
    if (
        not best
        or len(rates) < 3
        or (rate := best.settings.get("learning_rate")) not in (min(rates), max(rates))
    ):
        return None
    end, beyond = ("highest", "higher") if rate == max(rates) else ("lowest", "lower")
    return f"The best learning rate, {rate:g}, is the {end} that was tried. A {beyond} one may do better."


def rung_steps(total_steps: int) -> set[int]:
    """Return the first step at or after each rung. A trial is evaluated there, whatever `eval_steps` says."""
    return {math.ceil(round(rung * total_steps, 6)) for rung in RUNGS}


def extended(curve: Curve, step: int | None, total_steps: int | None, eval_loss: float | None) -> Curve:
    """Add the held-out loss of this step to the curve, unless it is before the curve's end or too near it."""
    if not (step and total_steps) or eval_loss is None or not math.isfinite(eval_loss):
        return curve
    share, last = step / total_steps, curve[-1][0] if curve else -1
    is_needed = share >= last + _POINTS_APART or any(last < mark <= share for mark in (*RUNGS, 1))
    return [*curve, (share, eval_loss)] if is_needed else curve
