"""Creating, changing, deleting and showing projects."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Text, delete, false, func, literal, select
from sqlalchemy.orm import Session, contains_eager

from app.context import Context
from app.keys import limits
from app.keys import logic as keys
from app.projects import first_release, progress
from app.projects.checks import check
from app.projects.copies import copied_bytes, copy_datasets, discard
from app.projects.run_length import check_new_length
from app.store import attempts, cleanup, disk, inputs, jobs, layout
from app.store.database import now
from app.store.idempotency import created_once
from app.store.tables import JobRow, ProjectDatasetRow, ProjectRow, TrialRow
from loraworks.errors import ConflictError, InputError, NotFoundError, SpecError, StorageError
from loraworks.formats import outputs
from loraworks.ipc.job_kinds import TRAIN
from loraworks.spec import Spec

_ALWAYS_CHANGEABLE = {"name", "priority"}

# A plan has a project row too, which the project routes must not show.
TRAINING_PROJECTS = (
    select(ProjectRow)
    .join(ProjectRow.job)
    .options(contains_eager(ProjectRow.job))
    .where(JobRow.kind == TRAIN.name)
)


def not_found(project_id: str) -> NotFoundError:
    return NotFoundError(f'There is no project "{project_id[:100]}". GET /api/v1/projects lists them.', "id")


def find(context: Context, session: Session, project_id: str, *, locked: bool = False) -> ProjectRow:
    """Return the caller's project. With `locked`, nobody else can change it until the transaction ends."""
    which = ProjectRow.id == project_id, context.caller.can_see(ProjectRow)
    if locked:  # in two steps, since the project may get a new job while we wait for it
        job_id = session.scalar(select(ProjectRow.job_id).where(*which).with_for_update())
        session.execute(select(JobRow.id).where(JobRow.id == job_id).with_for_update())
    if (project := session.scalar(select(ProjectRow).where(*which))) and project.job.kind == TRAIN.name:
        return project
    raise not_found(project_id)


def create(
    context: Context, spec: Spec, idempotency_key: str | None, labels: dict[str, Any] | None = None
) -> dict[str, Any]:
    def check_request() -> None:
        limits.check_priority(context.caller, spec.priority)
        check(context, spec)

    def add_row(session: Session) -> ProjectRow:
        return add(context, session, spec, labels=labels or {})

    with created_once(
        context.database,
        ProjectRow,
        context.caller.id,
        idempotency_key,
        spec,
        check=check_request,
        add=add_row,
    ) as (session, project):
        return describe(context, session, [project])[0]


def add(
    context: Context, session: Session, spec: Spec, job_options: dict[str, Any] | None = None, **columns: Any
) -> ProjectRow:
    """Insert a project of the caller's, whose spec has been checked."""
    project_id, owner = f"proj-{secrets.token_hex(12)}", context.caller.id
    session.add(project := ProjectRow(id=project_id, owner=owner, spec={}, created_at=now(), **columns))
    _store_spec(context, session, project, spec)
    jobs.create(session, project, **({"options": job_options} if job_options else {}))
    return project


def clone(
    context: Context, project_id: str, changes: dict[str, Any], idempotency_key: str | None
) -> dict[str, Any]:
    with context.database.read() as session:
        spec = _merged_spec(find(context, session, project_id), changes)
    return create(context, spec, idempotency_key)


def change(context: Context, project_id: str, changes: dict[str, Any]) -> dict[str, Any]:
    with context.database.read() as session:
        seen = find(context, session, project_id)
    checked = _changed_spec(seen, changes)
    if "priority" in changes:
        limits.check_priority(context.caller, checked.priority)
    if set(changes) - _ALWAYS_CHANGEABLE:
        check(context, checked, stored=Spec.parse(seen.spec))  # outside the lock, as it reads files
        if seen.job.state == "paused":
            check_new_length(context.storage, seen, checked)
    with context.database.write() as session:
        project = find(context, session, project_id, locked=True)
        spec = _changed_spec(project, changes)
        if set(changes) - _ALWAYS_CHANGEABLE:
            _store_spec(context, session, project, spec)
        else:
            _set_spec(project, spec)
        project.job.nice = -spec.priority
        return describe(context, session, [project])[0]


def apply_transition(
    context: Context, project_id: str, transition: Callable[[Session, ProjectRow], None]
) -> dict[str, Any]:
    """Apply a transition of the state machine to a project, and check the key's limits if it is queued."""
    with context.database.write() as session:
        project = find(context, session, project_id, locked=True)
        was_queued = project.job.state == "queued"
        transition(session, project)
        if joined_queue := project.job.state == "queued" and not was_queued:
            limits.check_queue(session, context.caller)
            limits.check_bytes(session, context.caller)
        result = describe(context, session, [project])[0]
    if joined_queue:
        context.broker.wake_workers()
    return result


def cancel(context: Context, project_id: str) -> dict[str, Any]:
    return disk.using_reserve(context.database, lambda: apply_transition(context, project_id, jobs.cancel))


def start(context: Context, project_id: str, *, only_if_created: bool = False) -> dict[str, Any]:
    """Queue a project. With `only_if_created`, one that has been started or cancelled is left as it is."""
    with context.database.read() as session:
        seen = find(context, session, project_id)
    try:
        return _copy_and_start(context, seen, only_if_created)
    except InputError:  # if the project has been deleted meanwhile, copying has made its folder again
        _clean(context, seen.id)
        raise


def _copy_and_start(context: Context, seen: ProjectRow, only_if_created: bool) -> dict[str, Any]:
    startable = seen.job.state in jobs.STARTABLE
    if startable and context.settings.storage_url:  # this process may be killed while it copies
        cleanup.schedule_fallback(context.database, "project", seen.id)
    copies = copy_datasets(context, seen.id, Spec.parse(seen.spec)) if startable else {}
    unused, size = list(copies.values()), copied_bytes(context, copies)
    min_features = first_release.min_features(context, seen, copies)

    def transition(session: Session, project: ProjectRow) -> None:
        if only_if_created and project.job.state != "created":
            return
        if project.job.state in jobs.STARTABLE and not (startable and project.spec == seen.spec):
            raise ConflictError("The project changed while it was being started. Start it again.")
        earlier = project.job
        jobs.start(session, project, copies, min_features)
        if project.job.copies == copies and startable:
            unused[:] = seen.job.copies.values()
            earlier.copied_bytes = 0
            project.job.copied_bytes = size

    try:
        result = apply_transition(context, seen.id, transition)
    except InputError:  # so nothing was committed
        discard(context, copies.values())
        raise
    discard(context, unused)
    return result


def _merged_spec(project: ProjectRow, changes: dict[str, Any]) -> Spec:
    """Return the project's spec with these changes. A null puts a setting back to its default."""
    merged = Spec.overlay(project.spec, changes)
    return Spec.parse({k: v for k, v in merged.items() if v is not None or k not in Spec.model_fields})


def _changed_spec(project: ProjectRow, changes: dict[str, Any]) -> Spec:
    """Return the project's spec with these changes, or refuse those that its status does not allow."""
    before, state = Spec.parse(project.spec), project.job.state
    if state not in (*jobs.STARTABLE, "paused"):  # a default that is sent again must not count as a choice
        changes = {
            name: value for name, value in changes.items() if (name, value) not in project.spec.items()
        }
    spec = _merged_spec(project, changes)
    fixed = [
        name
        for name in Spec.model_fields
        if name not in _ALWAYS_CHANGEABLE and getattr(spec, name) != getattr(before, name)
    ]
    if state == "paused":
        fixed = spec.conflicts_with(project.spec) + [name for name in fixed if "dataset" in name]
        # Files are copied for the workers when a project starts, and not when it is resumed.
        if {each.path for each in spec.evaluations if each.path} - {each.path for each in before.evaluations}:
            fixed.append("evaluations")
    if fixed and state not in jobs.STARTABLE:
        advice = (
            "Create a new project." if state == "completed" else "Cancel it first, or create a new project."
        )
        raise ConflictError(f"{fixed[0]} cannot change while the project is {state}. {advice}", fixed[0])
    return spec


def _set_spec(project: ProjectRow, spec: Spec) -> None:
    project.spec, project.initial_project = spec.to_stored(), spec.initial_project
    project.search_text = "\n".join((project.id, spec.name or "", spec.base_model)).casefold()


def matches(search: str) -> ColumnElement[bool]:
    """Return an SQL condition for the projects that have this text in their id, name or model.

    The name of a project that has none is the dashboard's: "Untitled", and the start of its id.
    """
    if "\0" in search:  # no name has it, SQLite would end the pattern there, and PostgreSQL refuses it
        return false()
    search = search.casefold()
    untitled = literal("untitled ") + func.substr(ProjectRow.id, len("proj-") + 1, 6, type_=Text)
    has_no_name = ProjectRow.search_text.startswith(ProjectRow.id + "\n\n")
    return ProjectRow.search_text.contains(search, autoescape=True) | (
        untitled.contains(search, autoescape=True) & has_no_name
    )


def _store_spec(context: Context, session: Session, project: ProjectRow, spec: Spec) -> None:
    inputs.initial_project(session, spec, context.caller.owner_filter)
    _set_spec(project, spec)
    session.flush()
    session.execute(delete(ProjectDatasetRow).where(ProjectDatasetRow.project_id == project.id))
    for upload in inputs.uploads_of(session, spec, TRAIN, context.caller.owner_filter):
        session.add(ProjectDatasetRow(project_id=project.id, dataset_id=upload.id))


def remove(context: Context, project_id: str) -> None:
    disk.using_reserve(context.database, lambda: _delete_rows(context, project_id))
    _clean(context, project_id)


def _delete_rows(context: Context, project_id: str) -> None:
    with context.database.write() as session:
        project = find(context, session, project_id, locked=True)
        if project.job.state == "running":
            raise ConflictError(
                "The project is running. Cancel it, wait until it has stopped, then delete it."
            )
        dependents = (
            select(ProjectRow.id).join(ProjectRow.job).where(ProjectRow.initial_project == project.id)
        )
        if dependent := session.scalar(dependents.where(JobRow.state != "completed").limit(1)):
            raise ConflictError(
                f"The project {dependent} starts from this one's adapter, and may still train. "
                "Delete that first."
            )
        if judged := inputs.job_judged_by(session, project):
            raise ConflictError(
                f"{judged.name or judged.project_id} is {judged.state}, and its grader uses this project's "
                "model. Wait until it has ended, or cancel it."
            )
        for job in jobs.follow_ups(session, project.id, locked=True):
            if job.state == "running":
                raise ConflictError(
                    f"The project's job {job.name} is running. Cancel it, wait until it has stopped, then "
                    "delete the project."
                )
            cleanup.schedule_for_job(session, job)
        session.delete(project)
        cleanup.schedule(session, "project", project.id)


def _clean(context: Context, project_id: str) -> None:
    with suppress(StorageError):  # the cleanup task will try again
        cleanup.clean_project(context.database, context.storage, project_id)


def output_location(project: ProjectRow) -> str | None:
    return project.job.folder and layout.project_path(project.id, project.job.folder)


def _settings_before_edit(project: ProjectRow) -> dict[str, JsonValue]:
    job = project.job
    if job.state not in ("paused", "failed", "cancelled") or not (job.folder and job.spec):
        return {}
    try:
        then, today = (Spec.parse(spec).model_dump(mode="json") for spec in (job.spec, project.spec))
    except SpecError:  # a newer version stored it, and must not break this one's lists
        return {}
    # A job that the first release's workers may take is stored without its `defaults_version`.
    ignored = {*_ALWAYS_CHANGEABLE, "defaults_version"}
    return {name: then[name] for name in then if then[name] != today[name] and name not in ignored}


def _sweep_trials(session: Session, projects: Sequence[ProjectRow]) -> dict[str | None, dict[str, Any]]:
    rows = session.scalars(select(TrialRow).where(TrialRow.project_id.in_([each.id for each in projects])))
    return {
        row.project_id: {
            "sweep_id": row.sweep_id,
            "number": row.number,
            "was_pruned": (row.outcome or {}).get("status") == "pruned",
        }
        for row in rows
    }


def describe(context: Context, session: Session, projects: Sequence[ProjectRow]) -> list[dict[str, Any]]:
    trainings = [project.job for project in projects]
    seconds = attempts.running_seconds(session, trainings)
    owners = keys.owner_names(session, context.caller, {project.owner for project in projects})
    trials = _sweep_trials(session, projects)

    def one(project: ProjectRow, job_progress: dict[str, Any]) -> dict[str, Any]:
        folder = (location := output_location(project)) and context.storage.display_path(location)
        return {
            **project.spec,
            **job_progress,
            "id": project.id,
            "created_at": project.created_at,
            "started_at": project.job.started_at,
            "completed_at": project.job.completed_at,
            "running_seconds": round(seconds[project.job.id], 3),
            "owner_id": project.owner or None,
            "owner_name": owners.get(project.owner),
            "settings_before_edit": _settings_before_edit(project),
            "sweep_trial": trials.get(project.id),
            "log_file": folder and f"{folder}/{outputs.LOG}",
            "output_path": folder,
            "verdicts": (project.job.result or {}).get("verdicts", []),
        }

    return list(map(one, projects, progress.of_jobs(session, trainings)))
