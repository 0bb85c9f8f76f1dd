"""Queueing, describing, cancelling and deleting follow-up jobs of any kind."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy.orm import Session

from app.context import Context
from app.keys import limits
from app.projects import logic as projects
from app.projects import progress
from app.projects.checks import check
from app.projects.copies import copied_bytes, copy_datasets, discard
from app.store import cleanup, disk, inputs, jobs, results
from app.store.idempotency import reused_key
from app.store.tables import JobRow, ProjectRow
from loraworks.errors import ConflictError, InputError, NotFoundError, QuotaError, StorageError
from loraworks.formats import outputs
from loraworks.formats.report import TaskResult
from loraworks.hub.families import gguf_family
from loraworks.ipc.job_kinds import JobKind
from loraworks.spec import Spec

_MAX_JOBS = 100  # of a project, so that its jobs and its artifacts are each one page


def trained_settings(context: Context, project_id: str) -> dict[str, Any]:
    """Return a completed project's settings, changed to use one device."""
    with context.database.read() as session:
        project = projects.find(context, session, project_id)
    if project.job.state != "completed":
        raise ConflictError(
            f"The project has no result yet: its status is {project.job.state}. Try when it has completed."
        )
    results.require_language_model(context.storage, project)
    return project.spec | {"num_devices": 1, "parallelism": "auto"}


def check_exportable(context: Context, project_id: str) -> None:
    """Refuse a family that has no exporter. If the report names no class, the job does that instead."""
    with context.database.read() as session:
        location = projects.output_location(projects.find(context, session, project_id))
    report = b"".join(context.storage.read_chunks(f"{location}/{outputs.REPORT}"))
    if report and (model_class := TaskResult.model_validate_json(report).export_check.get("model_class")):
        gguf_family(model_class)


def create(
    context: Context,
    project_id: str,
    kind: JobKind,
    spec: Spec,
    options: dict[str, Any],
    key: str | None,
    own_check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Queue a follow-up job. `options` reaches the job's module as `request.options`.

    `own_check` raises the faults that only this kind has. A repeated request is not checked again.
    """
    # The same Idempotency-Key gives the same name, by which a repeated request finds its job.
    name = "job-" + hashlib.sha256(f"{project_id} {key or secrets.token_hex()}".encode()).hexdigest()[:24]
    with context.database.read() as session:
        if earlier := jobs.follow_ups(session, project_id, name):
            return _repeated(session, earlier[0], kind, spec, options)
        trained = Spec.parse(projects.find(context, session, project_id).spec)
    check(context, spec, kind, stored=trained)
    own_check()
    cleanup.schedule_fallback(context.database, "job", name)
    copies = copy_datasets(context, name, spec, kind)
    size = copied_bytes(context, copies)
    try:
        with context.database.write() as session:
            project = projects.find(context, session, project_id, locked=True)
            if earlier := jobs.follow_ups(session, project_id, name):
                return _repeated(session, earlier[0], kind, spec, options)
            _check_room(session, project)
            inputs.uploads_of(session, spec, kind, context.caller.owner_filter)
            values = {
                "kind": kind.name,
                "name": name,
                "options": options,
                "copies": copies,
                "copied_bytes": size,
            }
            job = jobs.start_follow_up(session, project, spec, **values)
            limits.check_queue(session, context.caller)
            limits.check_bytes(session, context.caller)
            result = describe_jobs(session, [job])[0]
    except InputError:  # so nothing was committed
        discard(context, copies.values())
        raise
    context.broker.wake_workers()
    return result


def _repeated(
    session: Session, job: JobRow, kind: JobKind, spec: Spec, options: dict[str, Any]
) -> dict[str, Any]:
    """Describe the job that this Idempotency-Key made earlier, if it was made from the same request."""
    earlier = Spec.parse(job.spec)
    same_inputs = earlier.evaluations == spec.evaluations and (
        inputs.files_of(earlier, kind) == inputs.files_of(spec, kind)
    )
    if not (job.kind == kind.name and job.options == options and same_inputs):
        raise reused_key(job.name or job.project_id)
    return describe_jobs(session, [job])[0]


def _check_room(session: Session, project: ProjectRow) -> None:
    if len(jobs.follow_ups(session, project.id)) >= _MAX_JOBS:
        raise QuotaError(f"A project may keep {_MAX_JOBS} jobs beside its training. Delete one.")


def find(context: Context, session: Session, project_id: str, name: str, *, locked: bool = False) -> JobRow:
    project = projects.find(context, session, project_id, locked=locked)
    if found := jobs.follow_ups(session, project.id, name, locked=locked):
        return found[0]
    raise NotFoundError(
        f'The project has no job "{name[:100]}". GET /api/v1/projects/{project.id}/jobs lists them.', "job_id"
    )


def list_jobs(context: Context, project_id: str) -> list[dict[str, Any]]:
    with context.database.read() as session:
        return describe_jobs(
            session, jobs.follow_ups(session, projects.find(context, session, project_id).id)
        )


def get(context: Context, project_id: str, name: str) -> dict[str, Any]:
    with context.database.read() as session:
        return describe_jobs(session, [find(context, session, project_id, name)])[0]


def cancel(context: Context, project_id: str, name: str) -> dict[str, Any]:
    def write() -> dict[str, Any]:
        with context.database.write() as session:
            jobs.cancel_job(session, job := find(context, session, project_id, name, locked=True))
            return describe_jobs(session, [job])[0]

    return disk.using_reserve(context.database, write)


def remove(context: Context, project_id: str, name: str) -> None:
    def write() -> None:
        with context.database.write() as session:
            job = find(context, session, project_id, name, locked=True)
            if job.state == "running":
                raise ConflictError(
                    "The job is running. Cancel it, wait until it has stopped, then delete it."
                )
            session.delete(job)
            cleanup.schedule_for_job(session, job)

    disk.using_reserve(context.database, write)
    with suppress(StorageError):  # the cleanup task will try again
        cleanup.clean_project(context.database, context.storage, project_id)


def describe_jobs(session: Session, found: Sequence[JobRow]) -> list[dict[str, Any]]:
    fields = "project_id", "kind", "started_at", "completed_at"
    return [
        job_progress
        | {name: getattr(job, name) for name in fields}
        | {"id": job.name, "created_at": job.queued_at}
        | {"result": job.result if job.state == "completed" else None}
        for job, job_progress in zip(found, progress.of_jobs(session, found), strict=True)
    ]
