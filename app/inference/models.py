"""The names that a completed project's models go by.

ft:<base>:<suffix>:<project id>, or the id alone    the tuned model
the same with :ckpt-step-<N>                        one of its checkpoints
the same with :base                                 its base, with training's template and system prompt
<base>                                              that base as it was published
"""

from dataclasses import dataclass

from sqlalchemy import Select
from sqlalchemy.orm import Session

from app.context import Context
from app.projects.logic import TRAINING_PROJECTS
from app.store import layout
from app.store.results import TrainingSummary, summary_of
from app.store.tables import JobRow, ProjectRow
from loraworks.chat.requests import ModelVariant
from loraworks.errors import ConflictError, ModelError, NotFoundError
from loraworks.formats import outputs
from loraworks.ipc.job_kinds import MERGE
from loraworks.spec import Spec
from loraworks.spec.model_names import PROJECT_MODEL


@dataclass(frozen=True)
class Model:
    """A model that a chat request can name."""

    project: ProjectRow
    variant: ModelVariant
    step: int | None = None

    @property
    def summary(self) -> TrainingSummary:
        """The summary of its training, which must have completed."""
        return TrainingSummary.model_validate(self.project.job.result)

    @property
    def checkpoint(self) -> str | None:
        """The storage location of the checkpoint's weights, or None if the model is not a checkpoint."""
        if self.step is None:
            return None
        path = f"{outputs.checkpoint_folder(self.step)}/{outputs.CHECKPOINT_WEIGHTS}.safetensors"
        return layout.project_path(self.project.id, str(self.project.job.folder), path)


def tuned_name(project: ProjectRow, step: int | None = None) -> str:
    name = f"ft:{project.spec['base_model']}:{project.labels.get('suffix') or ''}:{project.id}"
    return name if step is None else f"{name}:ckpt-step-{step}"


def _trained(context: Context) -> Select[ProjectRow]:
    return TRAINING_PROJECTS.where(context.caller.can_see(ProjectRow)).order_by(ProjectRow.number.desc())


def able_to_chat(context: Context) -> Select[ProjectRow]:
    return _trained(context).where(JobRow.state == "completed", JobRow.result["writes_text"].as_boolean())


def named(context: Context, session: Session, name: str) -> Model | None:
    """Parse a model's name, whatever its project's status.

    Return None if the name has no project id in it.
    """
    if not (parts := PROJECT_MODEL.fullmatch(name)):
        return None
    if not (project := session.scalar(_trained(context).where(ProjectRow.id == parts[1]))):
        raise _unknown(name)
    return Model(project, "base" if parts[2] else "tuned", int(parts[3]) if parts[3] else None)


def find(context: Context, name: str) -> Model:
    """Return the model of this name, or raise an error that says why it cannot chat."""
    with context.database.read() as session:
        if not (model := named(context, session, name)):
            on_it = able_to_chat(context).where(JobRow.result["base_model"].as_string() == name).limit(1)
            if not (name.isprintable() and (project := session.scalar(on_it))):
                raise _unknown(name)
            return Model(project, "stock")
    job = model.project.job
    if job.state != "completed":
        raise ConflictError(
            f"The project has no model yet: its status is {job.state}. Try when it has completed.", "model"
        )
    if not ((summary := summary_of(model.project)) and summary.writes_text):
        raise ModelError(
            f"The project {job.project_id} cannot chat: it trained an image model or an encoder, which "
            "generates no text. For an encoder's labels, use `loraworks predict` or POST "
            "/api/v1/projects/{id}/predict. Download an image model's result to use it.",
            "model",
        )
    if model.checkpoint and context.storage.size(model.checkpoint) is None:
        raise _unknown(name)
    return model


def base_of(context: Context, project: ProjectRow) -> str:
    """Return the project's base model: a hub id, or a folder that is inside this machine's data roots."""
    # Like a merge, a chat reads none of the data files, which may be long gone.
    return context.confined(Spec.parse(project.spec), MERGE).base_model


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(
        f'There is no model "{name[:200]}". GET /v1/models lists those of completed projects.', "model"
    )
