"""The history of jobs' attempts on devices. Users see those of training, and usage is counted from all."""

from collections.abc import Sequence

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from app.store.database import now
from app.store.tables import AttemptRow, JobRow
from app.store.workers import NO_DEVICE, Device
from loraworks.ipc.job_kinds import TRAIN

_MAX_LISTED = 1000


def record_start(session: Session, job: JobRow, devices: Sequence[Device]) -> None:
    if job.device != NO_DEVICE:
        record = AttemptRow(job_id=job.id, attempt=job.attempt, worker_id=job.worker_id, started_at=now())
        record.devices = [device.name for device in devices]
        session.add(record)


def record_end(session: Session, job: JobRow, crash: str | None) -> None:
    """Record how the attempt ended. Call it just after `job` has left the state `running`."""
    outcome = {"queued": "requeued"}.get(job.state, job.state)
    if crash and job.state != "cancelled":
        outcome = "crashed"
    session.execute(
        update(AttemptRow)
        .where(AttemptRow.job_id == job.id, AttemptRow.attempt == job.attempt)
        .values(
            ended_at=now(),
            outcome=outcome,
            message=crash if outcome == "crashed" else job.error_message,
            last_step=job.progress.get("current_step", 0),
        )
    )


def record_message(session: Session, job_id: int, attempt: int, message: str) -> None:
    """Say why an attempt ended that neither failed nor crashed."""
    which = AttemptRow.job_id == job_id, AttemptRow.attempt == attempt
    session.execute(update(AttemptRow).where(*which).values(message=message))


def running_seconds(session: Session, jobs: Sequence[JobRow]) -> dict[int, float]:
    """Return, by each job's id, for how long workers have run it and the jobs that it goes on from."""
    totals = {job.id: job.earlier_seconds for job in jobs}
    seconds = func.sum(func.coalesce(AttemptRow.ended_at, now()) - AttemptRow.started_at)
    query = select(AttemptRow.job_id, seconds).where(AttemptRow.job_id.in_(totals))
    for job_id, own in session.execute(query.group_by(AttemptRow.job_id)):
        totals[job_id] += own
    return totals


def of_project(session: Session, project_id: str) -> tuple[Sequence[AttemptRow], bool]:
    """Return a project's training attempts, the newest first, and whether there are more."""
    query = select(AttemptRow).join(JobRow).where(JobRow.project_id == project_id, JobRow.kind == TRAIN.name)
    found = session.scalars(
        query.order_by(JobRow.id.desc(), AttemptRow.attempt.desc()).limit(_MAX_LISTED + 1)
    ).all()
    return found[:_MAX_LISTED], len(found) > _MAX_LISTED
