"""Queueing a prediction on a file, once its first rows have been checked."""

from functools import partial
from typing import Any

from app import checkers
from app.context import Context
from app.jobs import logic as jobs
from app.predictions.schemas import PredictionJobRequest
from app.projects import logic as projects
from app.projects.checks import small_enough_to_check
from app.store import inputs, results
from app.store.scratch import scratch_folder
from loraworks.formats import outputs
from loraworks.ipc.checks import PredictionCheckRequest
from loraworks.ipc.job_kinds import PREDICT, JobKind
from loraworks.spec import Spec
from loraworks.spec.prediction import PredictionOptions

_DATA_SETTINGS = ("dataset", "eval_dataset", "eval_fraction")  # the starts of their names


def create_job(
    context: Context, project_id: str, request: PredictionJobRequest, key: str | None
) -> dict[str, Any]:
    # The job's spec has the file as its dataset, so it is confined, fetched and kept as any dataset is.
    trained = jobs.trained_settings(context, project_id)
    settings = {name: value for name, value in trained.items() if not name.startswith(_DATA_SETTINGS)}
    spec = Spec.parse(settings | request.model_dump(include={"dataset_id", "dataset_path"}))
    options = request.options()
    check = partial(_check, context, project_id, spec, options)
    return jobs.create(context, project_id, PREDICT, spec, options.model_dump(mode="json"), key, check)


def _check(context: Context, project_id: str, spec: Spec, options: PredictionOptions) -> None:
    with context.database.read() as session:
        project = projects.find(context, session, project_id)
    with scratch_folder(context.settings.home) as scratch:
        location, description = results.export_location(project), scratch / outputs.DESCRIPTION
        try:
            context.storage.get(f"{location}/{outputs.DESCRIPTION}", description)
        except FileNotFoundError:
            raise context.storage.missing(f"The result of {project.id}", "projects") from None
        check_file(context, spec, PREDICT, options, str(description))


def check_file(
    context: Context, spec: Spec, kind: JobKind, options: PredictionOptions, description: str | None = None
) -> None:
    """Refuse options that do not suit the model, and a file that lacks the column that it reads."""
    with context.database.read() as session:
        uploads = inputs.uploads_of(session, spec, kind, context.caller.owner_filter)
    with scratch_folder(context.settings.home) as scratch:
        request = PredictionCheckRequest(
            spec=context.confined(spec, kind),
            uploads=inputs.fetch_uploads(context.storage, small_enough_to_check(uploads), scratch),
            description=description,
            options=options,
        )
        checkers.ask(context, request)
