"""Routes that predict on a whole file, with a project's result or with a base model."""

from typing import Any

from fastapi import APIRouter, Response

from app.admission import DELETIONS, LISTINGS, SPECS, AdmittedRoute, admitted
from app.context import Service
from app.jobs.schemas import Job
from app.predictions import base_models, files, schemas
from app.responses import BYTES, After, IdempotencyKey, Limit, Page, answers_with

router = APIRouter(tags=["predictions"], route_class=AdmittedRoute)


@router.post("/projects/{id}/predictions", status_code=201, response_model=Job)
@admitted(SPECS)
def create_predictions(
    id: str, request: schemas.PredictionJobRequest, context: Service, idempotency_key: IdempotencyKey = None
) -> Any:
    """Queue a job that predicts on every row of a file.

    The file comes back with new columns among the project's artifacts, as `{job_id}/{result.file}`.
    """
    return files.create_job(context, id, request, idempotency_key)


@router.post("/predictions", status_code=201, response_model=schemas.BasePrediction)
@admitted(SPECS)
def create_base_prediction(
    request: schemas.BasePredictionRequest, context: Service, idempotency_key: IdempotencyKey = None
) -> Any:
    """Queue a job in which a base model answers every row of a file. Its output can be trained on."""
    return base_models.create(context, request, idempotency_key)


@router.get("/predictions", response_model=Page[schemas.BasePrediction])
@admitted(LISTINGS)
def list_base_predictions(context: Service, after: After = None, limit: Limit = 100) -> Any:
    """List the predictions by base models, the newest first. Each is kept for 7 days after it has ended."""
    return base_models.list_page(context, after, limit)


@router.get("/predictions/{id}", response_model=schemas.BasePrediction)
def get_base_prediction(id: str, context: Service) -> Any:
    """A prediction's status, and once it has completed its result."""
    return base_models.describe(context, id)


@router.get("/predictions/{id}/file", **answers_with(BYTES))
@admitted(LISTINGS)
def download_base_prediction(id: str, context: Service) -> Response:
    """The rows with the model's answers."""
    return base_models.output_file(context, id)


@router.delete("/predictions/{id}", status_code=204)
@admitted(DELETIONS)
def delete_base_prediction(id: str, context: Service) -> None:
    """Delete a prediction with its file. One that is running stops."""
    base_models.PREDICTIONS.remove(context, id)
