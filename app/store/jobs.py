"""The job state machine. Every transition is one conditional UPDATE, and all of them are here.

created -> queued -> running -> completed | failed | cancelled
             ^          |-> paused -> queued
             '----------' lease expired, crash, or worker shutting down
"""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, and_, case, func, select, tuple_, update
from sqlalchemy.orm import Session

from app.store.database import now
from app.store.tables import Job, Project
from loraworks.errors import ConflictError, CrashError, LoraworksError
from loraworks.spec import Spec

State = Literal["created", "queued", "running", "paused", "completed", "failed", "cancelled"]
ENDED = ("completed", "failed", "cancelled")


@dataclass(frozen=True)
class Attempt:
    """A worker's hold on a job. Once the job has moved on, writes that name it change nothing."""

    job_id: int
    number: int

    @property
    def holds(self) -> ColumnElement[bool]:
        return and_(Job.id == self.job_id, Job.attempt == self.number, Job.state == "running")


def _update(session: Session, *conditions: ColumnElement[bool], **values: Any) -> Job | None:
    statement = update(Job).where(*conditions).values(**values).returning(Job)
    changed = session.scalars(
        statement.execution_options(populate_existing=True, synchronize_session=False)
    ).all()
    return changed[0] if changed else None


def _move(session: Session, job: Job, states: tuple[str, ...], **values: Any) -> bool:
    return _update(session, Job.id == job.id, Job.state.in_(states), **values) is not None


# What callers ask for.


def create(session: Session, project: Project, **inherited: Any) -> Job:
    session.add(job := Job(project_id=project.id, **inherited))
    session.flush()
    project.job_id = job.id
    session.flush()
    session.expire(project, ["job"])
    return job


def start(session: Session, project: Project) -> None:
    job = project.job
    if job.state == "completed":
        raise ConflictError("The project has completed. To train again, create a new project.")
    if job.state in ("failed", "cancelled"):
        # A changed experiment cannot use the old checkpoints. They stay where they are.
        same = job.spec is not None and not Spec.parse(project.spec).conflicts_with(job.spec)
        job = create(session, project, **({"folder": job.folder, "progress": job.progress} if same else {}))
    if not _move(session, job, ("created",), state="queued", queued_at=now(), spec=project.spec):
        resume(session, project)


def pause(session: Session, project: Project) -> None:
    job = project.job
    _refuse("paused", job, "created", *ENDED)
    if not _move(session, job, ("queued",), state="paused"):
        _move(session, job, ("running",), stop_request=func.coalesce(Job.stop_request, "pause"))


def resume(session: Session, project: Project) -> None:
    job = project.job
    _refuse("resumed", job, "created", *ENDED)
    if not _move(session, job, ("paused",), state="queued", queued_at=now(), spec=project.spec):
        _move(session, job, ("running",), stop_request=func.nullif(Job.stop_request, "pause"))


def cancel(session: Session, project: Project) -> None:
    job = project.job
    if job.state in ("completed", "failed"):
        raise ConflictError(f"The project has already {job.state}, so there is nothing to cancel.")
    if not _move(session, job, ("created", "queued", "paused"), state="cancelled", completed_at=now()):
        _move(session, job, ("running",), stop_request="cancel")


def _refuse(action: str, job: Job, *states: str) -> None:
    if job.state in states:
        advice = "" if job.state == "completed" else " Use start to run it."
        raise ConflictError(f"The project cannot be {action}: its status is {job.state}.{advice}")
    if job.stop_request == "cancel":
        raise ConflictError(
            f"The project cannot be {action}: it is being cancelled. Start it again once that is done."
        )


def queue_position(session: Session, job: Job) -> int | None:
    """1 for the job that is next."""
    if job.state != "queued":
        return None
    ahead = tuple_(Job.queued_at, Job.id) <= (job.queued_at, job.id)
    return session.scalar(select(func.count()).where(Job.state == "queued", ahead))


# What workers do.


def any_queued(session: Session) -> bool:
    return session.scalar(select(Job.id).where(Job.state == "queued").limit(1)) is not None


def claim(session: Session, lease_seconds: float) -> Job | None:
    oldest = select(Job.id).where(Job.state == "queued").order_by(Job.queued_at, Job.id).limit(1)
    job = _update(
        session,
        Job.id == oldest.scalar_subquery(),
        Job.state == "queued",
        state="running",
        attempt=Job.attempt + 1,
        lease_expires_at=now() + lease_seconds,
        started_at=func.coalesce(Job.started_at, now()),
    )
    if job:
        job.progress = job.progress | {"phase": "starting"}
    return job


def beat(session: Session, attempt: Attempt, lease_seconds: float, **values: Any) -> bool:
    """Renew the lease, and store `progress` or `folder`. False if the job is no longer this attempt's."""
    return _update(session, attempt.holds, lease_expires_at=now() + lease_seconds, **values) is not None


def instruction(session: Session, attempt: Attempt) -> str | None:
    """`pause`, `cancel`, `lost` if the job is no longer this attempt's, or None to go on."""
    row = session.execute(select(Job.stop_request).where(attempt.holds)).first()
    return row[0] if row else "lost"


def complete(session: Session, attempt: Attempt) -> None:
    _leave(session, attempt.holds, "completed")


def fail(session: Session, attempt: Attempt, error: LoraworksError) -> None:
    _leave(session, attempt.holds, "failed", error)


def hand_back(session: Session, attempt: Attempt) -> None:
    """The trainer stopped in good order. The job goes where its caller asked, or back to the queue."""
    _leave(session, attempt.holds, "queued")


def crash(
    session: Session, attempt: Attempt, cause: str, max_crashes: int, *, for_memory: bool = False
) -> None:
    _crash(session, attempt.holds, cause, max_crashes, memory_kills=Job.memory_kills + int(for_memory))


def sweep(session: Session, max_crashes: int) -> None:
    expired = and_(Job.state == "running", Job.lease_expires_at < now())
    _crash(session, expired, "its worker stopped answering.", max_crashes)


def _crash(session: Session, which: ColumnElement[bool], cause: str, max_crashes: int, **values: Any) -> None:
    error = CrashError(f"The job crashed {max_crashes} time(s), and was given up. The last time, {cause}")
    values["crashes"] = Job.crashes + 1
    _leave(session, and_(which, Job.crashes + 1 >= max_crashes), "failed", error, **values)
    _leave(session, which, "queued", **values)


def _leave(
    session: Session,
    which: ColumnElement[bool],
    to: State,
    error: LoraworksError | None = None,
    **values: Any,
) -> None:
    """Out of `running`. A cancel that was asked for wins over every outcome, and a pause over the queue."""
    cancelled = Job.stop_request == "cancel"
    paused = [(Job.stop_request == "pause", "paused")] if to == "queued" else []
    if error:
        values["error_code"] = case((cancelled, None), else_=error.code)
        values["error_message"] = case((cancelled, None), else_=error.message)
    _update(
        session,
        which,
        state=case((cancelled, "cancelled"), *paused, else_=to),
        completed_at=now() if to in ENDED else case((cancelled, now()), else_=None),
        stop_request=None,
        lease_expires_at=None,
        **values,
    )
