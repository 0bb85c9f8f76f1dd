"""Creating, showing, cancelling and deleting sweeps. `advance.py` runs them."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session, defer, joinedload

from app.context import Context
from app.keys import limits
from app.keys import logic as keys
from app.projects import logic as projects
from app.projects.checks import check
from app.store import disk
from app.store.database import lock, now
from app.store.idempotency import created_once
from app.store.tables import SweepRow
from app.sweeps import trials
from loraworks.errors import ConflictError, NotFoundError, QuotaError
from loraworks.hub.modality import refuse_unsuitable_space
from loraworks.spec.sweep import SweepSpec

MAX_RUNNING_SWEEPS = 10  # of one key

SWEEPS = select(SweepRow).options(defer(SweepRow.request), joinedload(SweepRow.best))


def find(context: Context, session: Session, sweep_id: str, *, locked: bool = False) -> SweepRow:
    query = select(SweepRow).where(SweepRow.id == sweep_id, context.caller.can_see(SweepRow))
    if sweep := session.scalar(query.with_for_update() if locked else query):
        return sweep
    raise NotFoundError(f'There is no sweep "{sweep_id[:100]}". GET /api/v1/sweeps lists them.', "id")


def create(context: Context, asked: SweepSpec, idempotency_key: str | None) -> dict[str, Any]:
    owner, sweep = context.caller.id, asked.resolved()

    def check_request() -> None:
        limits.check_priority(context.caller, sweep.spec.priority)
        check(context, sweep.spec)
        refuse_unsuitable_space(sweep, context.confined(sweep.spec).base_model)

    def add_row(session: Session) -> SweepRow:
        _check_running(session, owner)
        limits.check_bytes(session, context.caller)
        row = SweepRow(id=f"sweep-{secrets.token_hex(12)}", owner=owner, created_at=now())
        row.request, row.max_trials = sweep.to_stored(), sweep.trials
        row.name, row.base_model, row.measure = sweep.spec.name, sweep.spec.base_model, sweep.measure
        session.add(row)
        return row

    with created_once(
        context.database, SweepRow, owner, idempotency_key, asked, check=check_request, add=add_row
    ) as (session, row):
        session.refresh(row)
        return describe(context, session, row)


def _check_running(session: Session, owner: str) -> None:
    lock(session, f"sweeps of {owner}")
    running = select(func.count()).where(SweepRow.owner == owner, SweepRow.status == "running")
    if (session.scalar(running) or 0) >= MAX_RUNNING_SWEEPS:
        raise QuotaError(
            f"A key may have {MAX_RUNNING_SWEEPS} sweeps running. Wait for one to end, or cancel one."
        )


def cancel(context: Context, sweep_id: str) -> dict[str, Any]:
    def cancel_in_one_transaction() -> dict[str, Any]:
        with context.database.write() as session:
            sweep = find(context, session, sweep_id, locked=True)
            if sweep.status in ("completed", "failed"):
                raise ConflictError(f"The sweep has already {sweep.status}, so there is nothing to cancel.")
            if sweep.status == "running":
                trials.cancel_sweep(session, sweep)
                session.flush()
                session.refresh(sweep)
            return describe(context, session, sweep)

    return disk.using_reserve(context.database, cancel_in_one_transaction)


def remove(context: Context, sweep_id: str, with_projects: bool) -> None:
    with context.database.read() as session:
        if (sweep := find(context, session, sweep_id)).status == "running":
            raise ConflictError("The sweep is running. Cancel it, then delete it.")
        project_ids = [each.row.project_id for each in trials.of_sweep(session, sweep.id)]
    # The sweep goes last, so that a request that is refused half way can be sent again.
    for project_id in filter(None, project_ids if with_projects else ()):
        with suppress(NotFoundError):
            projects.remove(context, project_id)

    def delete_rows() -> None:
        with context.database.write() as session:
            session.delete(find(context, session, sweep_id, locked=True))

    disk.using_reserve(context.database, delete_rows)


def summarise(context: Context, session: Session, sweeps: Sequence[SweepRow]) -> list[dict[str, Any]]:
    names = (
        "id",
        "name",
        "base_model",
        "measure",
        "status",
        "note",
        "max_trials",
        "created_at",
        "completed_at",
    )
    owners = keys.owner_names(session, context.caller, {sweep.owner for sweep in sweeps})
    return [
        {name: getattr(sweep, name) for name in names}
        | {"best": sweep.best and trials.recorded(sweep.best), "owner_name": owners.get(sweep.owner)}
        for sweep in sweeps
    ]


def describe(context: Context, session: Session, sweep: SweepRow) -> dict[str, Any]:
    found = [each.trial for each in trials.of_sweep(session, sweep.id)]
    return sweep.request | summarise(context, session, [sweep])[0] | {"trials": found}
