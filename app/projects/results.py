"""Routes that serve what a project's job has written."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from app.admission import LISTINGS, AdmittedRoute, admitted
from app.context import Context, Service
from app.projects import curves, logic, schemas
from app.projects.archives import zipped
from app.projects.lines import blocks
from app.responses import BYTES, NO_SNIFFING, Page, answers_with, download
from app.store import jobs, layout
from loraworks.errors import NotFoundError
from loraworks.formats import outputs
from loraworks.formats.graded_answers import GradedGroup, with_steps
from loraworks.system.sizes import MIB

router = APIRouter(prefix="/projects/{id}", tags=["results"], route_class=AdmittedRoute)

_LOG_BYTES = 8 * MIB


def _location(context: Context, project_id: str) -> str | None:
    with context.database.read() as session:
        return logic.output_location(logic.find(context, session, project_id))


def _artifacts(context: Context, project_id: str, under: str | None = None) -> dict[str, tuple[str, int]]:
    """Return each artifact's location and size, by its path in the API. No other file is ever served.

    `under` is the first part of a path. With it, only the job that could have that path is listed.
    """
    with context.database.read() as session:
        training = logic.find(context, session, project_id).job
        later = jobs.follow_ups(session, project_id, under)
    found = {}
    for job in later if under and later else (training, *later):
        location = layout.project_path(project_id, str(job.folder))
        for name, size in (context.storage.sizes(location) if job.folder else {}).items():
            top = name.partition("/")[0]
            if top != outputs.CHECKPOINTS and (top != job.job_kind.result_folder or job.state == "completed"):
                found[f"{job.name}/{name}" if job.name else name] = f"{location}/{name}", size
    return found


def _lines(context: Context, project_id: str, name: str = outputs.METRICS) -> Iterator[bytes]:
    """Yield blocks of whole lines from a file that the job is writing."""
    location = _location(context, project_id)
    return blocks(context.storage.read_chunks(f"{location}/{name}") if location else iter(()))


@router.get("/metrics", response_model=Page[schemas.StepMetrics])
@admitted(LISTINGS)
def get_metrics(
    id: str,
    context: Service,
    after: Annotated[int, Query(ge=0, le=10**9, description="Only steps after this one.")] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Any:
    """The metrics of each step so far."""
    every = (line for block in _lines(context, id) for line in block.splitlines())
    lines = list(islice(every, after, after + limit + 1))
    return {"data": [json.loads(line) for line in lines[:limit]], "has_more": len(lines) > limit}


@router.get("/metrics.csv", **answers_with("text/csv"))
@admitted(LISTINGS)
def download_metrics(id: str, context: Service) -> Response:
    """The metrics as a CSV file, with a row for each step so far."""
    return download("metrics.csv", curves.as_csv(curves.table_of(_lines(context, id))), "text/csv")


@router.get("/curves", response_model=schemas.Curves)
@admitted(LISTINGS)
def get_curves(
    id: str, context: Service, points: Annotated[int, Query(ge=4, le=10_000)] = curves.POINTS
) -> Any:
    """Each metric, and `tokens_per_second`, downsampled to at most `points` steps with its spikes kept."""
    return curves.downsample(curves.table_of(_lines(context, id)), points)


@router.get("/graded-answers", response_model=Page[GradedGroup])
@admitted(LISTINGS)
def list_graded_answers(
    id: str,
    context: Service,
    after: Annotated[int, Query(ge=0, le=10**9, description="Only steps after this one.")] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Any:
    """A prompt with a few graded answers, for each step so far. Only a GRPO run has any."""
    stored = _lines(context, id, outputs.GRADED_ANSWERS)
    every = with_steps(line for block in stored for line in block.splitlines(keepends=True))
    lines = list(islice((line for step, line in every if step > after), limit + 1))
    return {"data": [json.loads(line) for line in lines[:limit]], "has_more": len(lines) > limit}


@router.get("/logs", **answers_with("text/plain"))
@admitted(LISTINGS)
def get_logs(
    id: str, context: Service, offset: Annotated[int, Query(ge=0, le=2**50, description="Bytes to skip.")] = 0
) -> PlainTextResponse:
    """The log of all attempts, up to 8 MiB of it. To follow it, pass `X-Next-Offset` back as `offset`."""
    text = b""
    if location := _location(context, id):
        text = b"".join(context.storage.read_chunks(f"{location}/{outputs.LOG}", offset, offset + _LOG_BYTES))
    return PlainTextResponse(text, headers=NO_SNIFFING | {"X-Next-Offset": str(offset + len(text))})


@router.get("/artifacts", response_model=Page[schemas.Artifact])
@admitted(LISTINGS)
def list_artifacts(id: str, context: Service) -> Any:
    """The files that can be downloaded. The adapter appears once it has passed its check.

    An evaluation's or a merge's files are under its id.
    """
    found = _artifacts(context, id).items()
    return {"data": [{"path": name, "size_bytes": size} for name, (_, size) in found], "has_more": False}


@router.get("/artifacts/{path:path}", **answers_with(BYTES))
@admitted(LISTINGS)
def download_artifact(id: str, path: str, context: Service) -> Response:
    """One file, such as `lora_model.safetensors`. A folder's name with `.zip` gives all that is in it."""
    folder, name = path.removesuffix(".zip"), path.rpartition("/")[2]
    found = _artifacts(context, id, folder.partition("/")[0])
    if path in found:
        location, size = found[path]
        return download(name, context.storage.read_chunks(location, 0, size), BYTES, size)
    above = path.removesuffix(name)
    inside = {each.removeprefix(above): file for each, file in found.items() if each.startswith(f"{folder}/")}
    if inside and folder != path:
        return download(name, zipped(context.storage, inside), BYTES)
    raise NotFoundError(
        f'The project has no artifact "{path[:200]}". GET /api/v1/projects/{id}/artifacts lists them.', "path"
    )
