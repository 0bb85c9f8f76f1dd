"""Creating, changing, deleting and showing projects."""

import secrets
from pathlib import Path
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.context import Context
from app.store import jobs
from app.store.database import now
from app.store.folders import project_folder, uploads_of
from app.store.tables import Project, ProjectDataset
from loraworks import outputs
from loraworks.data.reading import check_data
from loraworks.errors import ConflictError, NotFoundError
from loraworks.paths import check_model_name, confine
from loraworks.spec import Spec

_CHECK_SECONDS = 3


def find(session: Session, project_id: str) -> Project:
    if project := session.scalar(select(Project).where(Project.id == project_id)):
        return project
    raise NotFoundError(f'There is no project "{project_id[:100]}". GET /api/v1/projects lists them.', "id")


def check(context: Context, spec: Spec) -> None:
    """Refuse now what can be known without the model. The rest of a large file is read by the job."""
    settings = context.settings
    spec = confine(spec, settings.data_roots)
    if Path(spec.base_model).is_absolute():
        check_model_name(spec.base_model)
    with context.database.read() as session:
        uploads = uploads_of(session, settings.home, spec)
    check_data(spec, uploads, _CHECK_SECONDS)


def create(context: Context, spec: Spec) -> dict[str, Any]:
    check(context, spec)
    with context.database.write() as session:
        project = Project(id=f"proj-{secrets.token_hex(12)}", spec={}, created_at=now())
        session.add(project)
        _store_spec(context, session, project, spec)
        jobs.create(session, project)
        return shown(context, session, project)


def change(context: Context, project_id: str, changes: dict[str, Any]) -> dict[str, Any]:
    with context.database.read() as session:
        project = find(session, project_id)
        checked = _changed(project, changes)
    if set(changes) - {"name"}:
        check(context, checked)  # outside the write lock, as it reads files
    with context.database.write() as session:
        project = find(session, project_id)
        spec = _changed(project, changes)
        if set(changes) - {"name"}:
            _store_spec(context, session, project, spec)
        else:
            project.spec = spec.model_dump(mode="json")
        return shown(context, session, project)


def _changed(project: Project, changes: dict[str, Any]) -> Spec:
    """A null puts a setting back to its default."""
    before, state = Spec.parse(project.spec), project.job.state
    spec = Spec.parse(
        {k: v for k, v in (project.spec | changes).items() if v is not None or k not in Spec.model_fields}
    )
    fixed = [
        name for name in Spec.model_fields if name != "name" and getattr(spec, name) != getattr(before, name)
    ]
    if state == "paused":
        fixed = spec.conflicts_with(project.spec) + [name for name in fixed if "dataset" in name]
    if fixed and state not in ("created", "failed", "cancelled"):
        advice = (
            "Create a new project." if state == "completed" else "Cancel it first, or create a new project."
        )
        raise ConflictError(f"{fixed[0]} cannot change while the project is {state}. {advice}", fixed[0])
    return spec


def _store_spec(context: Context, session: Session, project: Project, spec: Spec) -> None:
    project.spec = spec.model_dump(mode="json")
    session.flush()
    session.execute(delete(ProjectDataset).where(ProjectDataset.project_id == project.id))
    for dataset_id in uploads_of(session, context.settings.home, spec):
        session.add(ProjectDataset(project_id=project.id, dataset_id=dataset_id))


def remove(context: Context, project_id: str) -> None:
    with context.database.write() as session:
        project = find(session, project_id)
        if project.job.state == "running":
            raise ConflictError(
                "The project is running. Cancel it, wait until it has stopped, then delete it."
            )
        session.delete(project)
    outputs.remove(project_folder(context.settings.home, project_id))


def output_folder(context: Context, project: Project) -> Path | None:
    folder = project.job.folder
    return project_folder(context.settings.home, project.id) / folder if folder else None


def progress(session: Session, project: Project) -> dict[str, Any]:
    job = project.job
    result = job.progress | {
        "status": job.state,
        "queue_position": jobs.queue_position(session, job),
        "attempt": job.attempt,
        "error_code": job.error_code,
        "error_message": job.error_message,
    }
    if job.state != "running":
        return result | {"phase": None, "eta_seconds": None}
    stopping = {"pause": "pausing", "cancel": "cancelling"}.get(job.stop_request or "")
    return result | {"phase": stopping or result["phase"]}


def shown(context: Context, session: Session, project: Project) -> dict[str, Any]:
    folder = output_folder(context, project)
    return {
        **project.spec,
        **progress(session, project),
        "id": project.id,
        "created_at": project.created_at,
        "started_at": project.job.started_at,
        "completed_at": project.job.completed_at,
        "log_file": str(folder / outputs.LOG) if folder else None,
        "output_path": str(folder) if folder else None,
    }
