"""Finding and fetching a job's inputs: its uploads, and the project that it starts from."""

from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from app.store import layout
from app.store.results import summary_of
from app.store.storage import Storage
from app.store.tables import DatasetRow, JobRow, ProjectRow
from loraworks import spec as specs
from loraworks.errors import SpecError
from loraworks.ipc.job_kinds import TRAIN, JobKind
from loraworks.spec import Spec
from loraworks.spec.graders import Grader, judges_in
from loraworks.spec.model_names import PROJECT_MODEL, is_on_judge_server


def files_of(spec: Spec, kind: JobKind) -> list[specs.Dataset]:
    """List the spec's data files that this kind of job reads."""
    datasets = [*spec.all_datasets(), spec.class_dataset()] if kind.reads_datasets else []
    evaluations = [each.dataset() for each in spec.evaluations] if kind.reads_evaluations else []
    return [file for file in (*datasets, *evaluations) if file]


def uploads_of(session: Session, spec: Spec, kind: JobKind, owner: str | None = None) -> list[DatasetRow]:
    """Return the uploads that the job reads, locked against deletion until the transaction ends."""
    wanted = [file.id for file in files_of(spec, kind) if file.id]
    query = select(DatasetRow).where(DatasetRow.id.in_(wanted)).with_for_update(read=True, key_share=True)
    rows = (
        session.scalars(query if owner is None else query.where(DatasetRow.owner == owner)) if wanted else ()
    )
    found = {row.id: row for row in rows}
    params = {spec.eval_dataset_id: "eval_dataset_id", spec.class_dataset_id: "class_dataset_id"}
    params |= {each.id: f"evaluations.{index}.id" for index, each in enumerate(spec.evaluations)}
    for missing in (name for name in wanted if name not in found):
        param = params.get(missing, "dataset_id")
        raise SpecError(
            f'{param} "{missing}" is not an upload. Send the file to POST /api/v1/datasets, '
            "and use the id in the answer.",
            param,
        )
    return list(found.values())


def fetch_uploads(storage: Storage, uploads: list[DatasetRow], scratch: Path) -> dict[str, tuple[str, str]]:
    """Return, for each upload's id, a local file and the name that it was uploaded under."""
    found = {}
    for upload in uploads:
        location = layout.dataset_path(upload.sha256)
        if storage.size(location) is None:
            raise storage.missing(f"The upload {upload.id}", "datasets")
        file = (storage.folder or scratch) / location
        if not storage.folder:
            storage.get(location, file)
        found[upload.id] = str(file), upload.filename
    return found


def initial_project(session: Session, spec: Spec, owner: str | None = None) -> ProjectRow | None:
    """Return the project that the spec starts from, locked against deletion until the transaction ends."""
    if not (wanted := spec.initial_project):
        return None
    session.execute(
        select(ProjectRow.id).where(ProjectRow.id == wanted).with_for_update(read=True, key_share=True)
    )
    project = session.scalar(select(ProjectRow).where(ProjectRow.id == wanted))
    if not project or project.job.kind != TRAIN.name or owner not in (None, project.owner):
        problem = "is not a project. GET /api/v1/projects lists them."
    elif project.job.state != "completed":
        problem = f"has no adapter yet: its status is {project.job.state}. Try when it has completed."
    elif project.spec["method"] == "full":
        problem = (
            "has method=full, and so no adapter. Download its model/ folder, and use that as base_model."
        )
    else:
        return project
    raise SpecError(f'initial_project "{wanted[:100]}" {problem}', "initial_project")


def graders_of(spec: Spec, kind: JobKind) -> dict[str, Grader]:
    """Return the spec's graders that this kind of job runs, each by its setting."""
    if not (kind.reads_evaluations and kind.loads_model):
        return {}
    return spec.graders_of_evaluations() if kind.is_follow_up else spec.graders()


def judge_projects(
    session: Session, graders: Mapping[str, Grader], owner: str | None = None
) -> list[ProjectRow]:
    """Return the completed projects that these graders name as their models."""
    found = {}
    for param, judge in judges_in(graders):
        if is_on_judge_server(judge.model) or not (name := PROJECT_MODEL.fullmatch(judge.model)):
            continue
        project = session.scalar(select(ProjectRow).where(ProjectRow.id == name[1]))
        if not project or project.job.kind != TRAIN.name or owner not in (None, project.owner):
            problem = "is not a project's model. GET /v1/models lists them."
        elif project.job.state != "completed":
            problem = f"has no model yet: its status is {project.job.state}. Try when it has completed."
        elif not ((summary := summary_of(project)) and summary.writes_text):
            problem = "generates no text. Name a chat model."
        elif name[3]:
            problem = "is a checkpoint, which cannot grade. Name the project's fine_tuned_model."
        else:
            found[project.id] = project
            continue
        raise SpecError(f'{param} "{judge.model[:200]}" {problem}', param)
    return list(found.values())


def job_judged_by(session: Session, project: ProjectRow) -> JobRow | None:
    """Return a job that is under way and has this project's model as a grader's judge, if there is one."""
    under_way = JobRow.state.in_(("queued", "running", "paused"))
    for job in session.scalars(select(JobRow).where(under_way, cast(JobRow.spec, Text).contains(project.id))):
        judges = judges_in(graders_of(Spec.parse(job.spec), job.job_kind))
        if any((name := PROJECT_MODEL.fullmatch(each.model)) and name[1] == project.id for _, each in judges):
            return job
    return None


def source_of(session: Session, job: JobRow, spec: Spec) -> ProjectRow | None:
    """Return the completed project whose adapter or model the job reads, if there is one."""
    if job.job_kind.is_follow_up:
        return session.scalar(select(ProjectRow).where(ProjectRow.id == job.project_id))
    return initial_project(session, spec)
