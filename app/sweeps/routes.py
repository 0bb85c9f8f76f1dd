"""Routes that create sweeps, report on them and stop them."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query

from app.admission import DELETIONS, LISTINGS, SPECS, AdmittedRoute, admitted
from app.context import Service
from app.responses import After, IdempotencyKey, Page
from app.store import paging
from app.store.tables import SweepRow
from app.sweeps import logic, schemas
from loraworks.spec.sweep import SweepSpec

router = APIRouter(prefix="/sweeps", tags=["sweeps"], route_class=AdmittedRoute)

_EXAMPLE = {
    "spec": {"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset_path": "examples/ferry.jsonl"},
    "space": {"learning_rate": {"low": 1e-4, "high": 5e-3}, "rank": [8, 16]},
    "trials": 8,
}


@router.post("", status_code=201, response_model=schemas.Sweep)
@admitted(SPECS)
def create_sweep(
    sweep: Annotated[SweepSpec, Body(examples=[_EXAMPLE])],
    context: Service,
    idempotency_key: IdempotencyKey = None,
) -> Any:
    """Check a spec and every value of the settings to vary, and start the sweep. Its trials are projects."""
    return logic.create(context, sweep, idempotency_key)


@router.get("", response_model=Page[schemas.SweepSummary])
@admitted(LISTINGS)
def list_sweeps(
    context: Service, after: After = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Any:
    """List the sweeps, the newest first, each with its best trial."""
    with context.database.read() as session:
        visible = context.caller.can_see(SweepRow)
        found, more = paging.page(session, SweepRow, logic.SWEEPS, visible, after, limit)
        return {"data": logic.summarise(context, session, found), "has_more": more}


@router.get("/{id}", response_model=schemas.Sweep)
@admitted(LISTINGS)
def get_sweep(id: str, context: Service) -> Any:
    """A sweep, with all of its trials so far and the best of them."""
    with context.database.read() as session:
        return logic.describe(context, session, logic.find(context, session, id))


@router.post("/{id}/cancel", response_model=schemas.Sweep)
def cancel_sweep(id: str, context: Service) -> Any:
    """Cancel the trials that have not ended, and start no others. Completed trials keep their results."""
    return logic.cancel(context, id)


@router.delete("/{id}", status_code=204)
@admitted(DELETIONS)
def delete_sweep(
    id: str,
    context: Service,
    projects: Annotated[
        bool, Query(description="Also delete its trials' projects, with their results.")
    ] = False,
) -> None:
    """Delete a sweep that has ended. Its trials stay as projects, unless `projects` is true."""
    logic.remove(context, id, projects)
