"""Routes that say whether and how a job would fit."""

import asyncio
import time
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict

from app.admission import DELETIONS, LISTINGS, PLAN_WAITS, SPECS, AdmittedRoute, admit, admitted, run_charged
from app.context import Service
from app.plans import logic
from app.responses import After, Limit, Page
from app.store.jobs import ENDED
from loraworks.spec import Size, Spec

router = APIRouter(prefix="/plans", tags=["plans"], route_class=AdmittedRoute)


class Plan(BaseModel):
    """Once it has completed, it has all the fields of `loraworks plan --json`."""

    model_config = ConfigDict(extra="allow")

    id: str
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    base_model: str
    created_at: datetime
    queue_position: int | None
    queue_note: str | None
    expected_start_at: datetime | None
    error_code: str | None
    error_message: str | None
    fits: bool | None = None
    peak_memory_bytes: int | None = None


@router.post("", response_model=Plan, responses={202: {"model": Plan, "description": "Not done yet."}})
@admitted(SPECS)
async def create_plan(
    spec: Spec,
    context: Service,
    response: Response,
    device_memory: Annotated[
        Size | None,
        Query(description="Estimate for a device of this size, such as `24GiB`, from the config."),
    ] = None,
    wait: Annotated[int, Query(ge=0, le=600, description="Seconds to wait for the answer.")] = 100,
) -> Any:
    """Measure a job on a device, or estimate it with no device at all.

    A measurement waits for this key's turn, and goes before the key's other jobs. No project is made.
    If no worker has answered in time, this gives 202: ask `GET /plans/{id}` later.
    """
    deadline = time.monotonic() + wait
    plan_id = await run_charged(logic.create, context, spec, device_memory)
    plan = await run_charged(logic.describe, context, plan_id)
    context.admission.release()
    while plan["status"] not in ENDED:
        if plan["queue_note"] or time.monotonic() >= deadline:
            response.status_code = 202
            break
        # The slot is held while sleeping, so a key's waits together cost no more than two would.
        async with admit(PLAN_WAITS, context.caller.id):
            await asyncio.sleep(0.25)
            plan = await run_charged(logic.describe, context, plan_id)
    return plan


@router.get("", response_model=Page[Plan])
@admitted(LISTINGS)
def list_plans(context: Service, after: After = None, limit: Limit = 100) -> Any:
    """List the plans of the last day, the newest first."""
    found, more = logic.list_page(context, after, limit)
    return {"data": found, "has_more": more}


@router.get("/{id}", response_model=Plan)
def get_plan(id: str, context: Service) -> Any:
    """A plan, for a day after it was asked for. If it failed, this gives its error."""
    return logic.describe(context, id)


@router.delete("/{id}", status_code=204)
@admitted(DELETIONS)
def delete_plan(id: str, context: Service) -> None:
    """Withdraw a plan, whether or not it is done."""
    logic.PLANS.remove(context, id)
