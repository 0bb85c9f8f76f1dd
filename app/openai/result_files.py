"""A job's one result file: its metrics, as a CSV file with OpenAI's columns. It is made when it is read."""

from collections.abc import Iterator

import pyarrow as pa

from app.context import Context
from app.projects import curves
from app.projects import logic as projects
from app.projects.lines import blocks
from app.store.tables import ProjectRow
from loraworks.errors import NotFoundError
from loraworks.formats import outputs

NAME = "step_metrics.csv"
TOKEN_ACCURACY = "accuracy/next_token"
REWARDS = {"train_reward_mean": "reward", "valid_reward_mean": "eval_reward"}  # of a reinforcement job

_PREFIX = "file-metrics-"
_COLUMNS = {
    "step": "step",
    "train_loss": "loss",
    "train_accuracy": TOKEN_ACCURACY,
    "valid_loss": "eval_loss",
    "valid_mean_token_accuracy": f"eval_{TOKEN_ACCURACY}",
}


def id_of(project: ProjectRow) -> str:
    return _PREFIX + project.id


def project_of(context: Context, file_id: str) -> ProjectRow | None:
    """Return the project whose result file this is, or None if the id is not that of a result file."""
    if not file_id.startswith(_PREFIX):
        return None
    with context.database.read() as session:
        project = projects.find(context, session, file_id.removeprefix(_PREFIX))
    if project.job.state != "completed":
        raise NotFoundError(f"The job {project.id} has no result file, because it has not succeeded.", "id")
    return project


def content(context: Context, project: ProjectRow) -> Iterator[bytes]:
    chunks = context.storage.read_chunks(f"{projects.output_location(project)}/{outputs.METRICS}")
    metrics = curves.table_of(blocks(chunks))
    columns = {
        theirs: metrics[ours] if ours in metrics.column_names else pa.nulls(len(metrics))
        for theirs, ours in (_COLUMNS | (REWARDS if "reward" in metrics.column_names else {})).items()
    }
    parts = curves.as_csv(pa.table(columns))
    yield next(parts).replace(b'"', b"")  # OpenAI's headings have no quotes, and the cells are numbers
    yield from parts
