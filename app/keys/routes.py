"""Routes for keys and their usage. Only an admin key may see or change the others."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import select

from app.admission import LISTINGS, AdmittedRoute, admitted
from app.context import Admin, Service
from app.keys import limits, logic
from app.keys.schemas import CreatedKey, CurrentKey, Key, KeyLimits, KeyUsage, NewKey, RevokedKey
from app.responses import Page
from app.store.tables import KeyRow

router = APIRouter(tags=["keys"], route_class=AdmittedRoute)


@router.post("/keys", status_code=201)
def create_key(asked: NewKey, context: Admin) -> CreatedKey:
    """Create a key. Once any key exists, every request needs one, on loopback too."""
    key, secret = logic.create(context.database, asked)
    return CreatedKey(**vars(Key.model_validate(key)), key=secret)


@router.get("/keys")
def list_keys(context: Admin) -> Page[Key]:
    """List the keys, the newest first, including those that are revoked."""
    with context.database.read() as session:
        return Page(data=[Key.model_validate(key) for key in logic.all_keys(session)], has_more=False)


@router.get("/keys/current")
@admitted(LISTINGS)
def get_current_key(context: Service) -> CurrentKey:
    """Get the name and the limits of this request's key, and how many jobs and bytes it has now."""
    owner = context.caller.id
    with context.database.read() as session:
        key = session.scalar(select(KeyRow).where(KeyRow.id == owner))
        return CurrentKey(
            key=Key.model_validate(key) if key else None,
            running_jobs=limits.count_jobs(session, owner, "running"),
            queued_jobs=limits.count_jobs(session, owner, "queued"),
            stored_bytes=limits.stored_bytes(session, owner),
        )


@router.patch("/keys/{id}")
def change_key(id: str, changes: KeyLimits, context: Admin) -> Key:
    """Change the limits that the body names. Null removes a limit. Running jobs are never stopped."""
    key = logic.change_limits(context.database, id, changes)
    context.broker.wake_workers()  # a higher limit may let a job start
    return Key.model_validate(key)


@router.delete("/keys/{id}")
def revoke_key(id: str, context: Admin) -> RevokedKey:
    """Revoke a key at once, and cancel its queued jobs.

    Its running jobs go on, and admin keys still see what it made.
    """
    key, cancelled = logic.revoke(context.database, id)
    return RevokedKey(**vars(Key.model_validate(key)), cancelled_jobs=cancelled)


@router.get("/usage")
@admitted(LISTINGS)
def get_usage(
    context: Service,
    since: Annotated[date | None, Query(description="The first day to count, in UTC.")] = None,
    until: Annotated[date | None, Query(description="The last day to count, in UTC.")] = None,
) -> Page[KeyUsage]:
    """Get this key's device-seconds and tokens. An admin key gets every key's, the largest first."""
    with context.database.read() as session:
        return Page(data=logic.usage_of(session, context.caller, since, until), has_more=False)
