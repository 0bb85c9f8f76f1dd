"""Finding the projects and jobs that use an upload."""

from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict
from sqlalchemy import select
from sqlalchemy.orm import Session, contains_eager

from app.context import Caller
from app.store import inputs
from app.store.tables import JobRow, ProjectDatasetRow, ProjectRow
from loraworks.ipc.job_kinds import PLAN, TRAIN
from loraworks.spec import Spec


class DatasetUse(BaseModel):
    """A project whose spec names an upload, or another job that has yet to finish reading it."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    project_id: str
    """For a job that belongs to no project, such as a base model's predictions, it is the job's own id."""
    project_name: str | None
    """Null if the project has no name, or belongs to another key."""
    kind: str
    """The kind of job, such as `train` or `evaluate`."""
    job_id: str | None
    """Only a project's follow-up job has one."""
    status: str
    blocks_deletion: bool


def uses_of(session: Session, caller: Caller, dataset_id: str, limit: int) -> Iterator[DatasetUse]:
    """Yield an upload's uses, starting with those that block its deletion. At most `limit` are projects."""

    def use(project: ProjectRow, job: JobRow) -> DatasetUse:
        return DatasetUse(
            project_id=project.id,
            project_name=project.spec.get("name") if caller.owner_filter in (None, project.owner) else None,
            kind=job.kind,
            job_id=job.name,
            status=job.state,
            blocks_deletion=job.state != "completed",
        )

    active = select(ProjectRow, JobRow).join(JobRow, JobRow.project_id == ProjectRow.id)
    active = active.where(
        JobRow.state.in_(("queued", "running")), JobRow.kind.not_in((TRAIN.name, PLAN.name))
    )
    for project, job in session.execute(active).all():
        if any(file.id == dataset_id for file in inputs.files_of(Spec.parse(job.spec), job.job_kind)):
            yield use(project, job)
    projects = (
        select(ProjectRow)
        .join(ProjectDatasetRow)
        .join(ProjectRow.job)
        .options(contains_eager(ProjectRow.job))
        .where(ProjectDatasetRow.dataset_id == dataset_id)
        .order_by(JobRow.state == "completed", ProjectRow.number.desc())
    )
    for project in session.scalars(projects.limit(limit)).all():
        yield use(project, project.job)
