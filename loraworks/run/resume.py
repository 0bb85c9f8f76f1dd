"""Finding the checkpoint that a run goes on from."""

import logging
from pathlib import Path

from loraworks.engine.checkpoints import Checkpoint, Checkpoints, found_on_main_rank
from loraworks.errors import ConflictError
from loraworks.formats.checkpoint import CheckpointState, RunIdentity
from loraworks.hub.fingerprint import what_changed
from loraworks.hub.teacher import about_teacher
from loraworks.run.prepare import PreparedRun
from loraworks.spec import Spec

log = logging.getLogger(__name__)


def stored_identity(spec: Spec, output: Path) -> RunIdentity | None:
    """Return what is recorded of the inputs that this run began with, or None if it is a new run."""
    state = Checkpoints(output).latest_state()
    return state if state and not spec.conflicts_with(state.spec) else None


def find_checkpoint(run: PreparedRun, output: Path, may_start_over: bool) -> Checkpoint | None:
    """Return the newest whole checkpoint, or None if the run starts at step 1.

    If the run has changed since then, that is an error. With `may_start_over`, the checkpoints are
    set aside instead.
    """
    return found_on_main_rank(run.ranks, lambda: _find(run, Checkpoints(output), may_start_over))


def _find(run: PreparedRun, checkpoints: Checkpoints, may_start_over: bool) -> Checkpoint | None:
    if not (latest := checkpoints.latest()) or not (problem := _what_changed(run, latest.state)):
        return latest
    step = latest.state.totals.step
    if not may_start_over:
        raise ConflictError(
            f"Cannot go on from the checkpoint of step {step}: {problem}. Put that back, or start a new run."
        )
    log.warning("The checkpoint of step %d is set aside, and the run starts over: %s.", step, problem)
    for earlier in checkpoints.steps():
        checkpoints.set_aside(earlier, "superseded")
    return None


def _what_changed(run: PreparedRun, state: CheckpointState) -> str | None:
    if changed := run.requested.conflicts_with(state.spec):
        before = state.spec.get(changed[0])
        return f"{', '.join(changed)} changed since it was written ({changed[0]} was {before})"
    before, now = state.origin.base_model if state.origin else None, run.builder.origin.base_model
    if before and now and (change := what_changed(before, now)):
        return change
    before, now = state.origin and state.origin.teacher_model, run.builder.origin.teacher_model
    if before and now and (change := what_changed(before, now)):
        return about_teacher(change)
    if state.data != run.builder.fingerprint:
        return "the data has changed since it was written"
    if state.totals.step > run.builder.order.total_steps:
        return f"the run would now end at step {run.builder.order.total_steps}"
    return None
