"""Running a whole sweep in this process, as one training job after another, with no service."""

import gc
import logging
import math
import secrets
from pathlib import Path

from pydantic import ValidationError

from loraworks.engine.checkpoints import Checkpoints
from loraworks.errors import (
    ConflictError,
    DataError,
    DoesNotFitError,
    HubUnavailableError,
    InputError,
    LoraworksError,
    StorageError,
    TrainingError,
    first_line,
    writing_to,
)
from loraworks.formats import outputs
from loraworks.formats.sweep import (
    FILE,
    FORMAT,
    NO_FINITE_LOSS,
    SweepReport,
    Trial,
    best_trial,
    extended,
)
from loraworks.hub.modality import refuse_unsuitable_space
from loraworks.ipc.job_kinds import TRAIN
from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import Progress, ProgressCallback, Stopped, StopRequest, ignore_progress
from loraworks.jobs.dispatch import run_job
from loraworks.spec.sweep import SweepSpec
from loraworks.sweeps.pruning import (
    OTHER_DATA,
    decided,
    first_rung,
    group_has_room,
    has_other_data,
    should_prune,
)
from loraworks.sweeps.search import next_settings
from loraworks.system.locks import locked_or_refused

log = logging.getLogger(__name__)


def run_sweep(
    sweep: SweepSpec, output: Path, *, resume: bool = False, on_progress: ProgressCallback = ignore_progress
) -> SweepReport:
    """Run the trials in folders of `output`, beside `sweep.json`. Raises `Stopped` as a single run does."""
    sweep, sweep_id = sweep.resolved(), secrets.token_hex(12)
    refuse_unsuitable_space(sweep, sweep.spec.base_model)
    refusal = f"Another sweep is writing to {output}. Choose another folder."
    with locked_or_refused(output, refusal), writing_to(output):
        trials = _earlier_trials(sweep, output, resume)
        while trial := _next_trial(sweep, trials):
            settings = ", ".join(f"{name} {value}" for name, value in trial.settings.items())
            log.info("Trial %d of %d: %s.", trial.number, sweep.trials, settings or "learning_rate auto")
            _TrialRunner(sweep, output, trials, trial.number - 1, on_progress).run(sweep_id)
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
    if sweep.prune:
        return list(earlier.trials)
    return [trial.model_copy(update={"next_rung": first_rung(sweep)}) for trial in earlier.trials]


def _next_trial(sweep: SweepSpec, trials: list[Trial]) -> Trial | None:
    """Return the trial to run next, after adding it to `trials` or deciding there which ones go on."""
    while not (trial := next((each for each in trials if not (each.has_ended or each.is_waiting)), None)):
        if group_has_room(sweep, trials) and (settings := next_settings(sweep, trials)) is not None:
            number = len(trials) + 1
            new = Trial(number=number, settings=settings, status="queued", next_rung=first_rung(sweep))
            trials.append(new.model_copy(update={"output": f"trial-{number:03d}"}))
        elif changed := decided(trials):
            for each in changed:
                trials[each.number - 1] = each
        else:
            return None
    return trial


def _write(sweep: SweepSpec, output: Path, trials: list[Trial]) -> SweepReport:
    report = SweepReport(sweep=sweep.to_stored(), trials=trials, best=best_trial(trials))
    outputs.write_json(output / FILE, report.model_dump(mode="json"))
    return report


class _TrialRunner:
    """Runs one of `trials` to its end or its next rung, and keeps it up to date there and in `sweep.json`."""

    def __init__(
        self, sweep: SweepSpec, output: Path, trials: list[Trial], index: int, on_progress: ProgressCallback
    ) -> None:
        self._sweep, self._output, self._trials, self._index = sweep, output, trials, index
        self._on_progress, self._folder = on_progress, output / str(self._trial.output)
        self._is_weak = self._has_other_data = self._is_interrupted = False

    @property
    def _trial(self) -> Trial:
        return self._trials[self._index]

    def run(self, sweep_id: str) -> None:
        sweep, trial = self._sweep, self._trial
        is_auto = not sweep.space and trial.number == 1  # as its checkpoints have it
        spec = sweep.spec if is_auto else sweep.spec_with(trial.settings)
        options = sweep.job_options(sweep_id)
        request = JobRequest(kind=TRAIN.name, spec=spec, output=str(self._folder), options=options)
        self._update(status="running")
        try:
            loss = run_job(request, self._watch)["eval_loss_after"]
        except Stopped:
            if self._has_other_data:
                raise ConflictError(
                    f"{OTHER_DATA} Put it back and resume, or choose another folder."
                ) from None
            self._update(status="pruned" if self._is_weak else "paused")
            if self._is_interrupted or not (self._is_weak or self._trial.is_waiting):
                raise
        except LoraworksError as error:
            self._fail(error)
        except Exception as error:
            log.exception("Trial %d has crashed.", trial.number)
            self._fail(TrainingError(f"It failed with {type(error).__name__}: {first_line(error)}."))
        else:
            if loss is not None and math.isfinite(loss):
                self._update(status="completed", eval_loss=loss)
            else:
                self._fail(TrainingError(NO_FINITE_LOSS))

    def _fail(self, error: LoraworksError) -> None:
        """Record the trial's failure. An error that every trial would have is raised, and uses up none."""
        is_about_the_spec = isinstance(error, InputError) and not isinstance(error, DoesNotFitError)
        if is_about_the_spec and error.param not in self._sweep.space:
            if len(self._trials) == 1 and not Checkpoints(self._folder).steps():
                outputs.remove(self._folder)  # so that the command can be run again once the spec is mended
                outputs.remove(self._output / FILE)
                raise error
            if len(self._trials) == 1 or isinstance(error, DataError | ConflictError):
                raise error
        if isinstance(error, StorageError | HubUnavailableError):
            raise error
        log.warning("Trial %d failed: %s", self._trial.number, error.message)
        self._update(status="failed", error_message=error.message)

    def _update(self, **changes: object) -> None:
        self._trials[self._index] = self._trial.model_copy(update=changes)
        _write(self._sweep, self._output, self._trials)

    def _watch(self, now: Progress) -> StopRequest | None:
        trial = self._trial
        if now.data_fingerprint not in (None, trial.data_fingerprint):
            found = {"data_fingerprint": now.data_fingerprint, "settings": trial.settings or now.schedule}
            prepared = trial.model_copy(update=found)
            self._has_other_data = has_other_data(
                prepared, [*(each for each in self._trials if each is not trial), prepared]
            )
            if not self._has_other_data:
                self._update(**found)
        if (curve := extended(trial.curve, now.eval_step, now.total_steps, now.eval_loss)) != trial.curve:
            self._update(eval_loss=now.eval_loss, curve=curve)
            self._is_weak = self._is_weak or should_prune(self._sweep, self._trial, self._trials)
        if request := self._on_progress(now):
            self._is_interrupted = True
            return request
        if self._is_weak or self._has_other_data:
            return "cancel"
        return "pause" if self._trial.is_waiting else None
