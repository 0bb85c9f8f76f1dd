"""Routes that serve what a project's job has written."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse, PlainTextResponse

from app.context import Context, Service
from app.projects import logic, schemas
from app.responses import Page
from loraworks import outputs
from loraworks.errors import NotFoundError
from loraworks.sizes import MIB

router = APIRouter(prefix="/projects/{id}", tags=["results"])

_LOG_BYTES = 8 * MIB
_AS_SENT = {"X-Content-Type-Options": "nosniff"}


def _folder(context: Context, project_id: str) -> Path | None:
    with context.database.read() as session:
        return logic.output_folder(context, logic.find(session, project_id))


def _artifacts(folder: Path | None) -> dict[str, Path]:
    """By their path in the API. Only these are served, so no request can name another file."""
    paths = [*folder.glob("*"), *folder.glob(f"{outputs.ADAPTER}/**/*")] if folder else []
    return {
        p.relative_to(folder or "").as_posix(): p for p in sorted(paths) if p.is_file() and p.name[0] != "."
    }


@router.get("/metrics", response_model=Page[schemas.StepMetrics])
def get_metrics(
    id: str,
    context: Service,
    after: Annotated[int, Query(ge=0, le=10**9, description="Only steps after this one.")] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Any:
    """A line for each step so far."""
    lines: list[bytes] = []
    if folder := _folder(context, id):
        with suppress(FileNotFoundError), (folder / outputs.METRICS).open("rb") as file:
            lines = [line for line in islice(file, after, after + limit + 1) if line.endswith(b"\n")]
    return {"data": [json.loads(line) for line in lines[:limit]], "has_more": len(lines) > limit}


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(
    id: str, context: Service, offset: Annotated[int, Query(ge=0, le=2**50, description="Bytes to skip.")] = 0
) -> PlainTextResponse:
    """The log of all attempts, up to 8 MiB of it. To follow it, pass `X-Next-Offset` back as `offset`."""
    text = b""
    if folder := _folder(context, id):
        with suppress(OSError), (folder / outputs.LOG).open("rb") as file:
            file.seek(offset)
            text = file.read(_LOG_BYTES)
    return PlainTextResponse(text, headers=_AS_SENT | {"X-Next-Offset": str(offset + len(text))})


@router.get("/artifacts", response_model=Page[schemas.Artifact])
def list_artifacts(id: str, context: Service) -> Any:
    """The files that can be downloaded. The adapter appears once it has passed its check."""
    found = []
    for name, path in _artifacts(_folder(context, id)).items():
        with suppress(FileNotFoundError):
            found.append({"path": name, "size_bytes": path.stat().st_size})
    return {"data": found, "has_more": False}


@router.get("/artifacts/{path:path}", response_class=FileResponse)
def download_artifact(id: str, path: str, context: Service) -> Response:
    """One file, such as `lora_model.safetensors`, `report.json` or `adapter/adapter_config.json`."""
    if not (file := _artifacts(_folder(context, id)).get(path)):
        raise NotFoundError(
            f'The project has no artifact "{path[:200]}". GET /api/v1/projects/{id}/artifacts lists them.',
            "path",
        )
    if path in (outputs.LOG, outputs.METRICS):  # they may grow while they are sent
        return PlainTextResponse(file.read_bytes(), headers=_AS_SENT)
    return FileResponse(file, filename=file.name, headers=_AS_SENT)
