"""Running a whole sweep in this process, as one training job after another, with no service."""

import gc
import logging
import math
import secrets
from pathlib import Path

from pydantic import ValidationError

from loraworks.errors import (
    ConflictError,
    DoesNotFitError,
    InputError,
    LoraworksError,
    SpecError,
    StorageError,
    writing_to,
)
from loraworks.formats import outputs
from loraworks.formats.sweep import FILE, FORMAT, NO_HELD_OUT_LOSS, SweepReport, Trial, best_trial, extended
from loraworks.ipc.job_kinds import TRAIN
from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import Progress, ProgressCallback, Stopped, StopRequest, ignore_progress
from loraworks.jobs.dispatch import run_job
from loraworks.spec.sweep import SweepSpec
from loraworks.sweeps.search import next_settings, should_prune
from loraworks.system.locks import locked_or_refused

log = logging.getLogger(__name__)


def run_sweep(
    sweep: SweepSpec, output: Path, *, resume: bool = False, on_progress: ProgressCallback = ignore_progress
) -> SweepReport:
    """Run the trials in folders of `output`, beside `sweep.json`. Raises `Stopped` as a single run does."""
    sweep, sweep_id = sweep.resolved(), secrets.token_hex(12)
    refusal = f"Another sweep is writing to {output}. Choose another folder."
    with locked_or_refused(output, refusal), writing_to(output):
        trials = _earlier_trials(sweep, output, resume)
        while trial := _next_trial(sweep, trials):
            trials[trial.number - 1 :] = [trial]
            settings = ", ".join(f"{name} {value}" for name, value in trial.settings.items())
            log.info("Trial %d of %d: %s.", trial.number, sweep.trials, settings)
            _TrialRunner(sweep, output, trials, on_progress).run(sweep_id)
            gc.collect()  # frees the trial's model, before the next one measures its memory
        return _write(sweep, output, trials)


def _earlier_trials(sweep: SweepSpec, output: Path, resume: bool) -> list[Trial]:
    if not (file := output / FILE).exists():
        if any(output.glob("trial-*")):
            raise ConflictError(f"{output} has trials but no {FILE}. Choose another folder.")
        return []
    if not resume:
        raise ConflictError(f"{output} already holds a sweep. Resume it (--resume), or choose another.")
    try:
        earlier = SweepReport.model_validate_json(file.read_bytes())
    except ValidationError:
        earlier = None
    if not earlier or earlier.format_version > FORMAT:
        raise ConflictError(f"{file} is damaged, or is from a newer loraworks. Choose another folder.")
    before = SweepSpec.parse(earlier.sweep)
    changed = [name for name, value in sweep.spec if value != getattr(before.spec, name)]
    if changed := changed + ["the space"] * (before.space != sweep.space):
        raise ConflictError(
            f"The sweep in {output} cannot go on, because {changed[0]} has changed. Put that back, or choose "
            "another folder."
        )
    return list(earlier.trials)


def _next_trial(sweep: SweepSpec, trials: list[Trial]) -> Trial | None:
    if trials and not trials[-1].has_ended:
        return trials[-1]
    if (settings := next_settings(sweep, trials)) is None:
        return None
    number = len(trials) + 1
    return Trial(number=number, settings=settings, status="running", output=f"trial-{number:03d}")


def _write(sweep: SweepSpec, output: Path, trials: list[Trial]) -> SweepReport:
    report = SweepReport(sweep=sweep.to_stored(), trials=trials, best=best_trial(trials))
    outputs.write_json(output / FILE, report.model_dump(mode="json"))
    return report


class _TrialRunner:
    """Runs the last of `trials`, and keeps it up to date there and in `sweep.json`."""

    def __init__(
        self, sweep: SweepSpec, output: Path, trials: list[Trial], on_progress: ProgressCallback
    ) -> None:
        self._sweep, self._output, self._trials, self._on_progress = sweep, output, trials, on_progress
        self._is_weak = should_prune(sweep, trials[-1], trials)

    def run(self, sweep_id: str) -> None:
        trial = self._trials[-1]
        folder, spec = self._output / str(trial.output), self._sweep.spec_with(trial.settings)
        request = JobRequest(kind=TRAIN.name, spec=spec, output=str(folder), options={"sweep": sweep_id})
        self._update()
        try:
            report = run_job(request, self._watch)
            if not report["held_out_examples"]:
                raise SpecError(NO_HELD_OUT_LOSS, "eval_fraction")
        except Stopped:
            if not self._is_weak:
                raise
            log.info("Trial %d is behind another, and is pruned.", trial.number)
            self._update(status="pruned")
        except StorageError:  # no other trial could be written either
            raise
        except LoraworksError as error:
            if self._would_fail_every_trial(error):
                outputs.remove(folder)  # so that the command can be run again once the spec is mended
                outputs.remove(self._output / FILE)
                raise
            log.warning("Trial %d failed: %s", trial.number, error.message)
            self._update(status="failed", error_message=error.message)
        else:
            if (loss := report["eval_loss_after"]) is not None and math.isfinite(loss):
                self._update(status="completed", eval_loss=loss)
            else:
                self._update(status="failed", error_message="Its held-out loss is not finite.")

    def _would_fail_every_trial(self, error: LoraworksError) -> bool:
        is_about_the_spec = isinstance(error, InputError) and not isinstance(error, DoesNotFitError)
        is_first = len(self._trials) == 1 and not self._trials[0].curve
        return is_first and is_about_the_spec and error.param not in self._sweep.space

    def _update(self, **changes: object) -> None:
        self._trials[-1] = self._trials[-1].model_copy(update=changes)
        _write(self._sweep, self._output, self._trials)

    def _watch(self, now: Progress) -> StopRequest | None:
        trial, loss = self._trials[-1], now.eval_loss
        if loss is not None and math.isfinite(loss) and loss != trial.eval_loss:
            self._update(eval_loss=loss, curve=extended(trial.curve, now.progress, loss, trial.eval_loss))
            self._is_weak = self._is_weak or should_prune(self._sweep, self._trials[-1], self._trials)
        return self._on_progress(now) or ("cancel" if self._is_weak else None)
