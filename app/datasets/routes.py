"""Routes for uploads and data reports."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from app.admission import (
    DELETIONS,
    LISTINGS,
    REPORTS,
    SPECS,
    UPLOADS,
    AdmittedRoute,
    admit,
    admitted,
    run_charged,
)
from app.context import Context, Service
from app.datasets import logic, previews
from app.datasets.uploads import receive_file
from app.datasets.uses import DatasetUse, uses_of
from app.guards import MULTIPART_ROOM
from app.keys import logic as keys
from app.responses import After, IdempotencyKey, Limit, Page
from app.store import paging, tables
from loraworks.formats.preview import Preview
from loraworks.spec import Spec

router = APIRouter(tags=["datasets"], route_class=AdmittedRoute)


def multipart(**others: Any) -> dict[str, Any]:
    """The OpenAPI description of a form with a file."""
    fields = {"file": {"type": "string", "format": "binary"}} | others
    form = {"type": "object", "required": list(fields), "properties": fields}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


async def take_upload(
    request: Request,
    context: Context,
    idempotency_key: str | None,
    check_form: Callable[[dict[str, str]], None] = lambda fields: None,
) -> tables.DatasetRow:
    if not idempotency_key:  # check the quota early, unless this may be a repeat, which needs no space
        size = int(request.headers.get("content-length", 0)) - MULTIPART_ROOM
        await run_in_threadpool(logic.check_room, context, max(0, size))
    async with receive_file(request, context.settings.home) as file:
        check_form(file.fields)
        async with admit(UPLOADS, context.caller.id):
            return await run_charged(logic.store, context, file, idempotency_key)


class Upload(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    filename: str
    size_bytes: int
    sha256: str
    created_at: datetime
    owner_name: str | None = Field(None, description="The key that uploaded it. Only an admin is told.")


def _described(context: Context, rows: Sequence[tables.DatasetRow]) -> list[Upload]:
    with context.database.read() as session:
        names = keys.owner_names(session, context.caller, {row.owner for row in rows})
    return [
        Upload.model_validate(row).model_copy(update={"owner_name": names.get(row.owner)}) for row in rows
    ]


@router.post("/datasets", status_code=201, openapi_extra=multipart())
async def upload_dataset(
    request: Request, context: Service, idempotency_key: IdempotencyKey = None
) -> Upload:
    """Store a file as it is. Its name's ending tells its format, and its `id` goes in `dataset_id`."""
    dataset = await take_upload(request, context, idempotency_key)
    return (await run_in_threadpool(_described, context, [dataset]))[0]


@router.get("/datasets")
@admitted(LISTINGS)
def list_datasets(context: Service, after: After = None, limit: Limit = 100) -> Page[Upload]:
    """List the uploads, the newest first."""
    with context.database.read() as session:
        visible = context.caller.can_see(tables.DatasetRow)
        found, more = paging.page(
            session, tables.DatasetRow, select(tables.DatasetRow), visible, after, limit
        )
    return Page(data=_described(context, found), has_more=more)


@router.get("/datasets/{id}")
def get_dataset(id: str, context: Service) -> Upload:
    """An upload's name, size and hash."""
    with context.database.read() as session:
        dataset = logic.find(context, session, id)
    return _described(context, [dataset])[0]


@router.get("/datasets/{id}/uses")
@admitted(LISTINGS)
def list_dataset_uses(id: str, context: Service, limit: Limit = 100) -> Page[DatasetUse]:
    """List the projects and jobs that use an upload, starting with those that block its deletion."""
    with context.database.read() as session:
        found = list(uses_of(session, context.caller, logic.find(context, session, id).id, limit + 1))
    return Page(data=found[:limit], has_more=len(found) > limit)


@router.get("/datasets/{id}/preview")
@admitted(SPECS)
def preview_dataset(
    id: str,
    context: Service,
    rows: Annotated[int, Query(ge=1, le=50, description="How many rows to return.")] = 5,
    header: Annotated[bool, Query(description="With `false`, a table's columns go by position.")] = True,
    encoding: Annotated[str | None, Query(description="As the setting `encoding`.")] = None,
) -> Preview:
    """An upload's columns and first rows, and how a job would read them. It needs no model."""
    return previews.preview(context, id, rows, header, encoding)


@router.delete("/datasets/{id}", status_code=204)
@admitted(DELETIONS)
def delete_dataset(id: str, context: Service) -> None:
    """Delete an upload, unless a project that has not completed uses it."""
    logic.remove(context, id)


@router.post("/data-reports")
@admitted(REPORTS)
def report_on_data(spec: Spec, context: Service) -> dict[str, Any]:
    """What a job with this spec would learn from: shapes, rows dropped, lengths and trained tokens.

    Nothing is queued, and no weights are loaded.
    """
    return logic.report(context, spec)
