"""The last stage of a run: export the weights of the last step, or of the best one."""

import logging
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from loraworks.engine.checkpoints import Checkpoints, found_on_main_rank
from loraworks.formats.checkpoint import INTERVALS, TrainingState
from loraworks.formats.report import ExportedStep, TaskResult
from loraworks.ipc.progress import ProgressReporter
from loraworks.run.load import LoadedRun

log = logging.getLogger(__name__)


def export(
    run: LoadedRun, state: TrainingState, output: Path, progress: ProgressReporter
) -> tuple[ExportedStep, TaskResult]:
    """Export the step that the run keeps. The model is of no use afterwards."""
    exported = _load_step_to_export(run, state, output)
    # Checking the export needs every rank of a sharded base, so the other ranks export a copy of their own.
    with nullcontext(output) if run.ranks.is_main else tempfile.TemporaryDirectory() as folder:
        return exported, run.task.export(exported, Path(folder), progress)


def _load_step_to_export(run: LoadedRun, state: TrainingState, output: Path) -> ExportedStep:
    step, after = state.step, state.latest
    wants_best = run.spec.needs_held_out()  # with load_best_model_at_end or early_stopping
    if wants_best and state.best_step and state.best_step != step:
        if best := found_on_main_rank(run.ranks, partial(Checkpoints(output).open, state.best_step)):
            best.load_weights(run.task)
            step, after = state.best_step, state.best
            if not run.requested.needs_held_out():
                note = (
                    f"Step {step} of {state.step} was exported, because its held-out loss is the lowest. To "
                    "export the last step, as for facts that no held-out row repeats, set "
                    f"num_epochs={run.spec.num_epochs:g}."
                )
                log.warning("%s", note)
                run.task.notes.append(note)
        else:
            run.task.notes.append("The best checkpoint is damaged, so the last step was exported.")
    before, after = dict(state.before or {}), dict(after or {})
    intervals_before, intervals_after = before.pop(INTERVALS, {}), after.pop(INTERVALS, {})
    return ExportedStep(
        exported_step=step,
        best_step=state.best_step,
        eval_loss_before=before.get("loss"),
        held_out_before=before,
        eval_loss_after=after.get("loss"),
        held_out_after=after,
        held_out_intervals_before=intervals_before,
        held_out_intervals_after=intervals_after,
    )
