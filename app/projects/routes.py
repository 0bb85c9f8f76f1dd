"""Routes that create projects, start and stop them, and report their progress."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from app.admission import DELETIONS, LISTINGS, SPECS, AdmittedRoute, admitted
from app.context import Service
from app.keys import logic as keys
from app.projects import logic, progress, schemas
from app.projects.events import Cursor
from app.projects.streams import EventStreams
from app.responses import EVENTS, UNBUFFERED, After, IdempotencyKey, Limit, Page, answers_with
from app.store import attempts, jobs, paging
from app.store.tables import JobRow, ProjectRow
from loraworks.spec import Spec

router = APIRouter(prefix="/projects", tags=["projects"], route_class=AdmittedRoute)

_EXAMPLE = {"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset_path": "examples/ferry.jsonl"}


@router.post("", status_code=201, response_model=schemas.Project)
@admitted(SPECS)
def create_project(
    spec: Annotated[Spec, Body(examples=[_EXAMPLE])], context: Service, idempotency_key: IdempotencyKey = None
) -> Any:
    """Check a spec and its data, and store it. Nothing runs until `start`."""
    return logic.create(context, spec, idempotency_key)


@router.get("", response_model=Page[schemas.Project])
@admitted(LISTINGS)
def list_projects(
    context: Service,
    status: jobs.State | None = None,
    search: Annotated[str, Query(max_length=200, description="Part of a name, a model or an id.")] = "",
    after: After = None,
    limit: Limit = 100,
) -> Any:
    """List the projects, the newest first."""
    query = logic.TRAINING_PROJECTS
    query = query.where(JobRow.state == status, context.caller.can_see(JobRow)) if status else query
    if search:
        query = query.where(logic.matches(search))
    order = JobRow.project_number if status else None
    with context.database.read() as session:
        found, more = paging.page(
            session, ProjectRow, query, context.caller.can_see(ProjectRow), after, limit, order
        )
        return {"data": logic.describe(context, session, found), "has_more": more}


@router.get("/{id}", response_model=schemas.Project)
def get_project(id: str, context: Service) -> Any:
    """A project's spec and progress."""
    with context.database.read() as session:
        return logic.describe(context, session, [logic.find(context, session, id)])[0]


@router.patch("/{id}", response_model=schemas.Project)
@admitted(SPECS)
def change_project(
    id: str, changes: Annotated[dict[str, Any], Body(examples=[{"memory_limit": "4GiB"}])], context: Service
) -> Any:
    """Change fields of the spec; null restores a default.

    `name` and `priority` can always change. Anything can while the project is created, failed or cancelled.
    While it is paused, those settings can that do not alter what is learnt.
    """
    return logic.change(context, id, changes)


@router.post("/{id}/clone", status_code=201, response_model=schemas.Project)
@admitted(SPECS)
def clone_project(
    id: str,
    context: Service,
    changes: Annotated[dict[str, Any] | None, Body(examples=[{"rank": 32}])] = None,
    idempotency_key: IdempotencyKey = None,
) -> Any:
    """Create a project with this one's spec, and any changes as `PATCH` takes them. It starts from step 0."""
    return logic.clone(context, id, changes or {}, idempotency_key)


@router.delete("/{id}", status_code=204)
@admitted(DELETIONS)
def delete_project(id: str, context: Service) -> None:
    """Delete a project that has no job running, with its checkpoints and results."""
    logic.remove(context, id)


@router.get("/{id}/progress", response_model=schemas.Progress)
async def get_progress(
    id: str,
    context: Service,
    request: Request,
    response: Response,
    wait: Annotated[
        float, Query(ge=0, le=300, description="Answer on the next change, or after this many seconds.")
    ] = 0,
    after: Annotated[
        str | None,
        Query(
            max_length=64,
            description="With `wait`, the `X-Progress-Version` header of your last answer. If the progress "
            "has changed since then, the answer comes at once.",
        ),
    ] = None,
) -> Any:
    """Get a project's progress. It is cheap enough to poll several times a second."""
    # Asynchronous, since FastAPI would otherwise change threads a second time, to check the answer.
    if wait:
        streams: EventStreams = request.app.state.streams
        await streams.wait_for_change(id, context.caller, after, wait)
        await run_in_threadpool(keys.require_valid, context.database, context.caller)
    if found := await run_in_threadpool(progress.of_project, context, id):
        response.headers["X-Progress-Version"] = progress.version_of(found)
        return found
    raise logic.not_found(id)


@router.get("/{id}/events", **answers_with(EVENTS))
async def stream_events(
    id: str,
    context: Service,
    request: Request,
    last_event_id: Annotated[
        str | None, Header(alias="Last-Event-ID", description="Go on from here.")
    ] = None,
    seconds: Annotated[int, Query(ge=0, le=86_400, description="Close the stream after this long.")] = 3600,
) -> StreamingResponse:
    """Server-sent events: `curves`, `steps`, `log` and `progress`, and `end` once the project has ended."""
    streams: EventStreams = request.app.state.streams
    if not (snapshot := await streams.first_snapshot(id, context.caller)):
        raise logic.not_found(id)
    cursor = Cursor.parse(last_event_id) if last_event_id else None
    events = streams.follow(id, context.caller, snapshot, cursor, seconds)
    return StreamingResponse(events, headers=UNBUFFERED, media_type=EVENTS)


@router.get("/{id}/attempts", response_model=Page[schemas.Attempt])
@admitted(LISTINGS)
def list_attempts(id: str, context: Service) -> Any:
    """Each time that a worker took the project, and how that ended. The newest 1,000, the newest first."""
    with context.database.read() as session:
        found, more = attempts.of_project(session, logic.find(context, session, id).id)
        return {"data": [vars(record) for record in found], "has_more": more}


@router.post("/{id}/start", response_model=schemas.Project)
@admitted(SPECS)
def start_project(id: str, context: Service) -> Any:
    """Queue the project. A failed or cancelled one goes on from its checkpoint."""
    return logic.start(context, id)


@router.post("/{id}/pause", response_model=schemas.Project)
def pause_project(id: str, context: Service) -> Any:
    """Checkpoint and free the worker. The status stays `running` until that is done."""
    return logic.apply_transition(context, id, jobs.pause)


@router.post("/{id}/resume", response_model=schemas.Project)
def resume_project(id: str, context: Service) -> Any:
    """Queue a paused project again. It ends as an unbroken run would."""
    return logic.apply_transition(context, id, jobs.resume)


@router.post("/{id}/cancel", response_model=schemas.Project)
def cancel_project(id: str, context: Service) -> Any:
    """Stop within five seconds. The status becomes `cancelled` once the trainer's memory is free."""
    return logic.cancel(context, id)
