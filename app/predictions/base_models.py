"""Predictions by a base model, such as a teacher that writes answers to train on. They need no project."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import Response
from sqlalchemy.orm import Session

from app.context import Context
from app.jobs.logic import describe_jobs
from app.jobs.standalone import StandaloneJobs
from app.predictions.files import check_file
from app.predictions.schemas import BasePredictionRequest
from app.projects import logic as projects
from app.projects.checks import check
from app.responses import BYTES, download
from app.store import jobs
from app.store.idempotency import reused_key
from app.store.tables import ProjectRow
from loraworks.errors import ConflictError
from loraworks.ipc.job_kinds import PREDICT_BASE
from loraworks.spec import Spec

PREDICTIONS = StandaloneJobs(PREDICT_BASE, "prediction", kept_days=7)


def create(context: Context, request: BasePredictionRequest, key: str | None) -> dict[str, Any]:
    # The job's spec has the file as its dataset, so it is confined, fetched and kept as any dataset is.
    spec = request.spec(request.model_dump(include={"dataset_id", "dataset_path"}))
    check(context, spec, PREDICT_BASE)
    check_file(context, spec, PREDICT_BASE, options := request.options())
    stored = options.model_dump(mode="json")
    start = partial(jobs.start_standalone, kind=PREDICT_BASE.name, options=stored)
    prediction_id = PREDICTIONS.create(context, spec, start, key)
    with context.database.read() as session:
        row = PREDICTIONS.find(context, session, prediction_id)
        if (Spec.parse(row.spec), row.job.options) != (spec, stored):
            raise reused_key(row.id)
        return _described(session, [row])[0]


def describe(context: Context, prediction_id: str) -> dict[str, Any]:
    with context.database.read() as session:
        return _described(session, [PREDICTIONS.find(context, session, prediction_id)])[0]


def list_page(context: Context, after: str | None, limit: int) -> dict[str, Any]:
    with context.database.read() as session:
        found, more = PREDICTIONS.page(context, session, after, limit)
        return {"data": _described(session, found), "has_more": more}


def output_file(context: Context, prediction_id: str) -> Response:
    with context.database.read() as session:
        row = PREDICTIONS.find(context, session, prediction_id)
        state, result, folder = row.job.state, row.job.result, projects.output_location(row)
    if state != "completed" or not result:
        raise ConflictError(
            f"The prediction has no file yet: its status is {state}. Try when it has completed."
        )
    location = f"{folder}/{result['file']}"
    if (size := context.storage.size(location)) is None:
        raise context.storage.missing(f"The file of {prediction_id}", "projects")
    return download(result["file"], context.storage.read_chunks(location, 0, size), BYTES, size)


def _described(session: Session, rows: Sequence[ProjectRow]) -> list[dict[str, Any]]:
    described = describe_jobs(session, [row.job for row in rows])
    return [
        job | {"id": row.id, "base_model": row.spec["base_model"]}
        for row, job in zip(rows, described, strict=True)
    ]
