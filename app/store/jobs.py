"""The job state machine. Every transition is one conditional UPDATE, and all of them are here.

created -> queued -> running -> completed | failed | cancelled
             ^          |-> paused -> queued
             '----------' lease expired, crash, too small a device, busy hub, or worker shutting down
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, and_, case, delete, func, literal, select, update
from sqlalchemy.orm import Session

from app.store import attempts, chat_memory, cleanup, compatibility, fair_share, forecast, usage, workers
from app.store.compatibility import AFTER_FIRST_RELEASE, FIRST_RELEASE
from app.store.database import lock, now
from app.store.queue import PLAN_NICE, Offer
from app.store.tables import CounterRow, DeviceAllocationRow, EventRow, JobRow, KeyRow, ProjectRow
from app.worker_pools import WorkerPool, pools_for_job
from loraworks.errors import ConflictError, CrashError, DoesNotFitError, HubUnavailableError, LoraworksError
from loraworks.ipc.job_kinds import PLAN, TRAIN
from loraworks.spec import Spec
from loraworks.system.sizes import format_size

State = Literal["created", "queued", "running", "paused", "completed", "failed", "cancelled"]
ENDED = ("completed", "failed", "cancelled")
STARTABLE = ("created", "failed", "cancelled")
LOST_LEASES = "lost_leases"
MAX_HUB_REFUSALS = 20  # in a row, which takes over two hours with the default lease


@dataclass(frozen=True)
class AttemptId:
    """Identifies one attempt at a job. Once the job has moved on, writes that name it change nothing."""

    job_id: int
    number: int

    @property
    def is_current(self) -> ColumnElement[bool]:
        return and_(JobRow.id == self.job_id, JobRow.attempt == self.number, JobRow.state == "running")


def _update(session: Session, *conditions: ColumnElement[bool], **values: Any) -> Sequence[JobRow]:
    statement = update(JobRow).where(*conditions).values(**values).returning(JobRow)
    changed = session.scalars(
        statement.execution_options(populate_existing=True, synchronize_session=False)
    ).all()
    for job in (job for job in changed if "state" in values and job.kind == TRAIN.name):
        event = EventRow(id=f"evt-{secrets.token_hex(12)}", project_id=job.project_id, status=job.state)
        event.attempt, event.error_message = job.attempt, job.error_message
        event.created_at = event.due_at = now()
        session.add(event)
    return changed


def _transition(session: Session, job: JobRow, states: tuple[str, ...], **values: Any) -> bool:
    return bool(_update(session, JobRow.id == job.id, JobRow.state.in_(states), **values))


# Transitions that API requests ask for. The caller has locked the project and its job.


def _add(session: Session, project: ProjectRow, **values: Any) -> JobRow:
    job = JobRow(project_id=project.id, project_number=project.number, owner=project.owner, **values)
    session.add(job)
    session.flush()
    return job


def create(session: Session, project: ProjectRow, **inherited: Any) -> JobRow:
    job = _add(session, project, **inherited)
    project.job_id = job.id
    session.flush()
    session.expire(project, ["job"])
    return job


def _queued(job: JobRow, spec: Spec, min_features: int, device: str | None = None) -> dict[str, Any]:
    """Return the column values that put a job in the queue with this spec."""
    return {
        "state": "queued",
        "queued_at": now(),
        "nice": -spec.priority,
        "num_devices": spec.num_devices,
        "needed_bytes": 0,
        "not_before": 0,
        "workload": None if device else forecast.workload_of(job.owner, job.kind, spec),
        **compatibility.queued_columns(spec, device or spec.device, max(job.min_features, min_features)),
    }


def start(
    session: Session,
    project: ProjectRow,
    copies: dict[str, str] | None = None,
    min_features: int = AFTER_FIRST_RELEASE,
) -> None:
    """Queue a project. A failed or cancelled one gets a new job, which keeps the checkpoints if it can."""
    job = project.job
    if job.state == "completed":
        raise ConflictError("The project has completed. To train again, create a new project.")
    if job.state in ("failed", "cancelled"):
        # A changed experiment cannot use the old checkpoints. They stay where they are.
        same = job.spec is not None and not Spec.parse(project.spec).conflicts_with(job.spec)
        inherited = "folder", "stored_bytes", "progress", "counted_tokens", "min_features"
        kept = {name: getattr(job, name) for name in inherited}
        if same:
            kept["earlier_seconds"] = attempts.running_seconds(session, [job])[job.id]
            job.folder, job.stored_bytes = None, 0
        job = create(session, project, **(kept if same else {}))
    queued = _queued(job, Spec.parse(project.spec), min_features)
    if not _transition(session, job, ("created",), copies=copies or {}, **queued):
        resume(session, project)


def start_plan(
    session: Session, project: ProjectRow, copies: dict[str, str], device_memory: int | None
) -> None:
    """Queue a plan, ahead of its own key's other jobs."""
    job = create(session, project, kind=PLAN.name, copies=copies, options={"device_memory": device_memory})
    device, needs = (workers.NO_DEVICE, {"num_devices": 1}) if device_memory else (None, {})
    queued = _queued(job, Spec.parse(project.spec), AFTER_FIRST_RELEASE, device)
    _transition(session, job, ("created",), **queued | needs | {"nice": PLAN_NICE})


def start_standalone(session: Session, project: ProjectRow, copies: dict[str, str], **values: Any) -> None:
    """Queue the one job of a row that is not a project, such as a base model's prediction."""
    job = create(session, project, copies=copies, **values)
    _transition(session, job, ("created",), **_queued(job, Spec.parse(project.spec), AFTER_FIRST_RELEASE))


def start_follow_up(session: Session, project: ProjectRow, spec: Spec, **values: Any) -> JobRow:
    """Queue a follow-up job, such as a merge. The project keeps the status of its training job."""
    job = _add(session, project, **values)
    min_features = max(project.job.min_features, AFTER_FIRST_RELEASE)  # it reads what training wrote
    _transition(session, job, ("created",), **_queued(job, spec, min_features))
    return job


def follow_ups(
    session: Session, project_id: str, name: str | None = None, *, locked: bool = False
) -> Sequence[JobRow]:
    """Return a project's follow-up jobs, the newest first, or only the one with this name."""
    named = JobRow.name.is_not(None) if name is None else JobRow.name == name
    query = select(JobRow).where(JobRow.project_id == project_id, named).order_by(JobRow.id.desc())
    return session.scalars(query.with_for_update() if locked else query).all()


def pause(session: Session, project: ProjectRow) -> None:
    job = project.job
    _refuse("paused", job, "created", *ENDED)
    if not _transition(session, job, ("queued",), state="paused"):
        _transition(session, job, ("running",), stop_request=func.coalesce(JobRow.stop_request, "pause"))


def resume(session: Session, project: ProjectRow) -> None:
    job = project.job
    _refuse("resumed", job, "created", *ENDED)
    spec = Spec.parse(project.spec)
    # The first release's workers keep a job of theirs only if they would get it back as they knew it.
    changed = job.spec is None or Spec.parse(job.spec) != spec
    limited = session.scalar(select(KeyRow.max_running_jobs).where(KeyRow.id == job.owner)) is not None
    queued = _queued(job, spec, AFTER_FIRST_RELEASE if changed or limited else FIRST_RELEASE)
    if not _transition(session, job, ("paused",), **queued):
        _transition(session, job, ("running",), stop_request=func.nullif(JobRow.stop_request, "pause"))


def cancel(session: Session, project: ProjectRow) -> None:
    cancel_job(session, project.job)


def cancel_job(session: Session, job: JobRow) -> None:
    if job.state in ("completed", "failed"):
        what = "job" if job.name else "project"
        raise ConflictError(f"The {what} has already {job.state}, so there is nothing to cancel.")
    if _transition(session, job, ("created", "queued", "paused"), state="cancelled", completed_at=now()):
        cleanup.schedule_for_job(session, job)
    else:
        _transition(session, job, ("running",), stop_request="cancel")


def cancel_queued(session: Session, owner: str) -> int:
    """Cancel every queued job of a key, and return how many there were."""
    queued = JobRow.owner == owner, JobRow.state == "queued"
    cancelled = _update(session, *queued, state="cancelled", completed_at=now())
    for job in cancelled:
        cleanup.schedule_for_job(session, job)
    return len(cancelled)


def hide_from_first_release(session: Session, owner: str) -> None:
    """Keep a key's queued jobs from the first release's workers, which ignore `max_running_jobs`."""
    visible = JobRow.owner == owner, JobRow.state == "queued", JobRow.min_features == FIRST_RELEASE
    _update(session, *visible, **compatibility.requiring(AFTER_FIRST_RELEASE))


def _refuse(action: str, job: JobRow, *states: str) -> None:
    if job.state in states:
        advice = "" if job.state == "completed" else " Use start to run it."
        raise ConflictError(f"The project cannot be {action}: its status is {job.state}.{advice}")
    if job.stop_request == "cancel":
        raise ConflictError(
            f"The project cannot be {action}: it is being cancelled. Start it again once that is done."
        )


# Transitions that workers make.


def claim(session: Session, offer: Offer, lease_seconds: float) -> tuple[JobRow, list[workers.Device]] | None:
    """Start the next job that the worker can run, and return it with its devices.

    If that job needs more devices than are free, it reserves the machine, and nothing is claimed.
    """
    for uuid in sorted(device.uuid for device in offer.devices if device.kind == "cuda"):
        lock(session, uuid)
    free = offer.free(session)
    features = compatibility.feature_count()
    while (job := offer.next_job(session, free, locked=True)) and compatibility.needs_newer_worker(job):
        _transition(session, job, ("queued",), reserved_by=None, **compatibility.requiring(features + 1))
    if not job:
        return None
    if not (chosen := offer.choose(job, free)):
        _transition(
            session, job, ("queued",), reserved_by=offer.machine, reserved_until=now() + lease_seconds
        )
        chat_memory.request_eviction(session, offer.too_crowded_for(job, free))
        return None
    if not fair_share.take_turn(session, job):  # another worker has just started a job of the same key
        return None
    _transition(
        session,
        job,
        ("queued",),
        state="running",
        attempt=JobRow.attempt + 1,
        worker_id=offer.worker_id,
        reserved_by=None,
        not_before=0,
        lease_expires_at=now() + lease_seconds,
        started_at=func.coalesce(JobRow.started_at, now()),
        progress=job.progress | {"phase": "starting"},
        **compatibility.requiring(features),
    )
    session.add_all(DeviceAllocationRow(device_uuid=device.uuid, job_id=job.id) for device in chosen)
    attempts.record_start(session, job, chosen)
    return job, chosen


def heartbeat(session: Session, attempt: AttemptId, lease_seconds: float, **values: Any) -> str | None:
    """Renew the lease, and store `progress`, `folder` or `stored_bytes`. Return what `pending_stop` would."""
    statement = (
        update(JobRow).where(attempt.is_current).values(lease_expires_at=now() + lease_seconds, **values)
    )
    row = session.execute(statement.returning(JobRow.stop_request)).first()
    return row[0] if row else "lost"


def pending_stop(session: Session, attempt: AttemptId) -> str | None:
    """Return why the attempt must stop: `pause`, `cancel`, or `lost` if it no longer has the job."""
    row = session.execute(select(JobRow.stop_request).where(attempt.is_current)).first()
    return row[0] if row else "lost"


def complete(session: Session, attempt: AttemptId, result: dict[str, Any] | None = None) -> None:
    _leave_running(session, attempt.is_current, "completed", result=result, copied_bytes=0)


def fail(session: Session, attempt: AttemptId, error: LoraworksError) -> None:
    """Fail the job. If a newer version queued it, this one may be at fault, so a newer worker gets it."""
    if not _pass_to_newer_worker(session, attempt, error.message):
        _leave_running(session, attempt.is_current, "failed", error)


def _pass_to_newer_worker(
    session: Session, attempt: AttemptId, message: str, *conditions: ColumnElement[bool]
) -> bool:
    """If a newer version queued the job, put it back for a newer worker. Return whether that was done."""
    features = compatibility.feature_count()
    from_newer_api = and_(attempt.is_current, JobRow.api_features > features, *conditions)
    if passed := _leave_running(session, from_newer_api, "queued", **compatibility.requiring(features + 1)):
        attempts.record_message(session, attempt.job_id, attempt.number, message)
    return passed


def requeue(session: Session, attempt: AttemptId) -> None:
    """Put back a job whose trainer stopped cleanly, unless its owner has asked to pause or cancel it."""
    _leave_running(session, attempt.is_current, "queued")


def postpone(session: Session, attempt: AttemptId, error: HubUnavailableError, seconds: float) -> None:
    """Put back a job that the hub did not serve, or fail it after `MAX_HUB_REFUSALS` such attempts in a row.

    It waits `seconds`, or up to 8 times that if it recurs.
    """
    refusals = 1 + (session.scalar(select(JobRow.hub_refusals).where(attempt.is_current)) or 0)
    not_before = now() + seconds * 2 ** min(refusals - 1, 3)
    if refusals >= MAX_HUB_REFUSALS:
        message = f"The job was given up after {refusals} attempts in a row that the hub did not serve."
        fail(session, attempt, HubUnavailableError(f"{message} {error.message}", error.param))
    elif _leave_running(session, attempt.is_current, "queued", not_before=not_before, hub_refusals=refusals):
        attempts.record_message(session, attempt.job_id, attempt.number, error.message)


def requeue_for_larger_device(
    session: Session,
    attempt: AttemptId,
    error: LoraworksError,
    needed: int,
    had: int,
    pools: Sequence[WorkerPool] = (),
) -> None:
    """Put back a job that did not fit in `had` bytes, or fail it if there is no larger device.

    The devices of `pools` count even if those have no worker now, since the job will scale them up.
    """
    if not (job := session.scalar(select(JobRow).where(attempt.is_current))):
        return
    had = min([had, *chat_memory.left_for_job(session, job)])  # a chat model may have come since the claim
    declared = [pool.device_memory for pool in pools_for_job(pools, job.device, job.num_devices, had)]
    largest = max([workers.Capacity.of(session).largest(job.device, job.num_devices) or 0, *declared])
    if largest > had:  # `needed` may be an estimate, so the largest device gets its chance in any case
        _leave_running(session, attempt.is_current, "queued", needed_bytes=min(max(needed, had + 1), largest))
    else:
        message = f"{error.message} No worker has a larger device than this one of {format_size(had)}."
        fail(session, attempt, DoesNotFitError(message, error.param))


def crash(
    session: Session, attempt: AttemptId, cause: str, max_crashes: int, *, for_memory: bool = False
) -> None:
    """Count a crash. The job goes back to the queue, or fails once it has crashed `max_crashes` times.

    An out-of-date worker leaves the last try to a newer one.
    """
    if not _pass_to_newer_worker(session, attempt, cause, JobRow.crashes + 1 >= max_crashes):
        memory_kills = JobRow.memory_kills + int(for_memory)
        _crash(session, attempt.is_current, cause, max_crashes, memory_kills=memory_kills)


def expired(session: Session) -> Sequence[JobRow]:
    query = select(JobRow).where(JobRow.state == "running", JobRow.lease_expires_at < now())
    return session.scalars(query.with_for_update(skip_locked=True)).all()


def lose_lease(session: Session, attempt: AttemptId, cause: str, max_crashes: int) -> bool:
    """Count an expired lease as a crash. Return False if the worker has renewed it meanwhile."""
    lapsed = and_(attempt.is_current, JobRow.lease_expires_at < now())
    if lost := _crash(session, lapsed, cause, max_crashes):
        session.execute(
            update(CounterRow).where(CounterRow.name == LOST_LEASES).values(value=CounterRow.value + 1)
        )
    return lost


def _crash(session: Session, which: ColumnElement[bool], cause: str, max_crashes: int, **values: Any) -> bool:
    error = CrashError(f"The job crashed {max_crashes} time(s), and was given up. The last time, {cause}")
    values["crashes"] = JobRow.crashes + 1
    given_up = _leave_running(
        session, and_(which, JobRow.crashes + 1 >= max_crashes), "failed", error, cause, **values
    )
    return given_up or _leave_running(session, which, "queued", None, cause, **values)


def _leave_running(
    session: Session,
    which: ColumnElement[bool],
    to: State,
    error: LoraworksError | None = None,
    crash: str | None = None,
    **values: Any,
) -> bool:
    """Move a job out of `running`.

    A requested cancel overrides any outcome, and a pause overrides `queued`.
    """
    values.setdefault("hub_refusals", 0)
    cancelled = JobRow.stop_request == "cancel"
    paused = [(JobRow.stop_request == "pause", "paused")] if to == "queued" else []
    if error:
        values["error_code"] = case((cancelled, None), else_=error.code)
        values["error_message"] = case(
            (cancelled, None), else_=literal(error.message, JobRow.error_message.type)
        )
    left = _update(
        session,
        which,
        state=case((cancelled, "cancelled"), *paused, else_=to),
        completed_at=now() if to in ENDED else case((cancelled, now()), else_=None),
        stop_request=None,
        lease_expires_at=None,
        **values,
    )
    for job in left:
        session.execute(delete(DeviceAllocationRow).where(DeviceAllocationRow.job_id == job.id))
        attempts.record_end(session, job, crash)
        device_seconds = usage.record(session, job)
        if device_seconds and job.state != "queued":  # a job that is interrupted does not cost its key's turn
            fair_share.charge(session, job.owner, device_seconds)
        cleanup.schedule_for_job(session, job)
    return bool(left)
