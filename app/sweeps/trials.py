"""A sweep's trials in the database. One that is under way has no state of its own: its job's is the truth."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.store import jobs
from app.store.database import now
from app.store.tables import JobRow, ProjectRow, SweepRow, TrialRow
from loraworks.formats.sweep import NO_FINITE_LOSS, Trial, best_trial


class StoredTrial(NamedTuple):
    row: TrialRow
    job: JobRow | None  # only until the trial's outcome is recorded
    trial: Trial


def of_sweep(session: Session, sweep_id: str, *, unrecorded_only: bool = False) -> list[StoredTrial]:
    """Return a sweep's trials in order, or only those whose outcome is not recorded yet."""
    unrecorded = TrialRow.outcome.is_(None)
    query = (
        select(TrialRow, JobRow)
        .outerjoin(ProjectRow, (ProjectRow.id == TrialRow.project_id) & unrecorded)
        .outerjoin(JobRow, JobRow.id == ProjectRow.job_id)
        .where(TrialRow.sweep_id == sweep_id, *([unrecorded] if unrecorded_only else []))
        .order_by(TrialRow.number)
        .execution_options(populate_existing=True)
    )
    return [StoredTrial(row, job, _trial(row, job)) for row, job in session.execute(query)]


def _trial(row: TrialRow, job: JobRow | None) -> Trial:
    outcome = row.outcome or {"status": "cancelled"}  # a project that was deleted before it ended
    if job:
        outcome = {
            "status": "queued" if job.state == "created" else job.state,
            "eval_loss": job.progress.get("eval_loss"),
            "curve": job.progress.get("held_out_curve", []),
            "error_message": job.error_message,
            "data_fingerprint": job.progress.get("data_fingerprint"),
        }
        if job.state == "completed" and outcome["eval_loss"] is None:
            outcome |= {"status": "failed", "error_message": NO_FINITE_LOSS}
    settings = row.settings or (job and job.progress.get("schedule")) or {}
    return Trial(
        number=row.number, settings=settings, next_rung=row.next_rung, project_id=row.project_id, **outcome
    )


def record(stored: StoredTrial, **changes: object) -> StoredTrial:
    """Store a trial's outcome for good. Whatever is later done with its project does not change it."""
    trial = stored.trial.model_copy(update=changes)
    stored.row.settings = trial.settings
    stored.row.outcome = trial.model_dump(
        mode="json", include={"status", "eval_loss", "curve", "error_message", "data_fingerprint"}
    )
    return StoredTrial(stored.row, None, trial)


def stop(session: Session, stored: StoredTrial, **outcome: object) -> StoredTrial:
    """Cancel a trial's project and record this outcome, unless the project has just ended by itself."""
    job = project.job if (project := _locked_project(session, stored.row)) else None
    stored = StoredTrial(stored.row, job, _trial(stored.row, job))
    if not job or stored.trial.has_ended:
        return record(stored)
    jobs.cancel_job(session, job)
    return record(stored, **outcome)


def _locked_project(session: Session, row: TrialRow) -> ProjectRow | None:
    which = ProjectRow.id == row.project_id
    job_id = session.scalar(select(ProjectRow.job_id).where(which).with_for_update())
    session.execute(select(JobRow.id).where(JobRow.id == job_id).with_for_update())
    return session.scalar(select(ProjectRow).where(which).execution_options(populate_existing=True))


def hold(session: Session, stored: StoredTrial) -> None:
    """Pause a trial's project at its rung. One that is paused or stopping already is left as it is."""
    project = _locked_project(session, stored.row)
    if project and project.job.state in ("queued", "running") and not project.job.stop_request:
        jobs.pause(session, project)
        stored.row.is_held = True


def release(session: Session, stored: StoredTrial) -> None:
    """Resume a trial's project that `hold` paused."""
    project = _locked_project(session, stored.row)
    if project and project.job.state in ("paused", "running"):
        jobs.resume(session, project)
    stored.row.is_held = False


def note_best(sweep: SweepRow, trials: Sequence[StoredTrial]) -> None:
    best = best_trial([each.trial for each in trials])
    sweep.best_number = best.number if best else None


def cancel_sweep(session: Session, sweep: SweepRow, note: str | None = None) -> None:
    """End a sweep that the caller has locked, and cancel the trials that are under way."""
    trials = [
        each if each.row.outcome else stop(session, each, status="cancelled")
        for each in of_sweep(session, sweep.id)
    ]
    note_best(sweep, trials)
    sweep.status, sweep.note, sweep.completed_at = "cancelled", note, now()


def recorded(row: TrialRow) -> Trial:
    return _trial(row, None)
