"""The record of a project's attempts at training. The state machine writes it, and never reads it."""

from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.store.database import now
from app.store.tables import AttemptRecord, Job
from app.store.workers import Device

_LISTED = 1000


def began(session: Session, job: Job, devices: Sequence[Device]) -> None:
    if job.kind == "train":
        record = AttemptRecord(job_id=job.id, attempt=job.attempt, worker_id=job.worker_id, started_at=now())
        record.devices = [device.name for device in devices]
        session.add(record)


def ended(session: Session, job: Job, crash: str | None) -> None:
    """`job` has just left `running`."""
    outcome = {"queued": "requeued"}.get(job.state, job.state)
    if crash and job.state != "cancelled":
        outcome = "crashed"
    session.execute(
        update(AttemptRecord)
        .where(AttemptRecord.job_id == job.id, AttemptRecord.attempt == job.attempt)
        .values(
            ended_at=now(),
            outcome=outcome,
            message=crash if outcome == "crashed" else job.error_message,
            last_step=job.progress.get("current_step", 0),
        )
    )


def of_project(session: Session, project_id: str) -> tuple[Sequence[AttemptRecord], bool]:
    """The newest first, and whether there are more."""
    query = select(AttemptRecord).join(Job).where(Job.project_id == project_id)
    found = session.scalars(
        query.order_by(Job.id.desc(), AttemptRecord.attempt.desc()).limit(_LISTED + 1)
    ).all()
    return found[:_LISTED], len(found) > _LISTED
