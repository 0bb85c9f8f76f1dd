"""Checks of a key's limits. They hold the key's lock, so that two requests at once cannot both pass.

`max_running_jobs` is applied when workers claim jobs, in app/store/fair_share.py.
"""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.context import Caller
from app.keys.logic import UNKNOWN_KEY
from app.store.database import lock
from app.store.tables import DatasetRow, JobRow, KeyRow, ProjectRow
from loraworks.errors import ForbiddenError, QuotaError, UnauthorizedError
from loraworks.system.sizes import format_size


def count_jobs(session: Session, owner: str, state: str) -> int:
    return session.scalar(select(func.count()).where(JobRow.owner == owner, JobRow.state == state)) or 0


def stored_bytes(session: Session, owner: str) -> int:
    uploads = select(func.sum(DatasetRow.size_bytes)).where(DatasetRow.owner == owner)
    results = select(func.sum(JobRow.stored_bytes + JobRow.copied_bytes)).join(
        ProjectRow, ProjectRow.id == JobRow.project_id
    )
    return int(sum(session.scalar(q) or 0 for q in (uploads, results.where(ProjectRow.owner == owner))))


def check_priority(caller: Caller, priority: int) -> None:
    if caller.max_priority is not None and priority > caller.max_priority:
        raise ForbiddenError(
            f"priority is {priority}, but this key may use at most {caller.max_priority}. Lower it, or ask "
            "the service's operator to raise the key's max_priority.",
            "priority",
        )


def check_queue(session: Session, caller: Caller) -> None:
    """Check that the key may have the job that has just been queued. Call it before the commit."""
    # Either the key's revocation waits for this job and cancels it, or this sees the revocation.
    if session.scalar(select(KeyRow.revoked_at).where(KeyRow.id == caller.id).with_for_update(read=True)):
        raise UnauthorizedError(UNKNOWN_KEY)
    if caller.max_queued_jobs is None:
        return
    lock(session, caller.id)
    if count_jobs(session, caller.id, "queued") > caller.max_queued_jobs:
        raise QuotaError(
            f"This key may have {caller.max_queued_jobs} job(s) queued. Wait for one to start, or cancel one."
        )


def check_bytes(session: Session, caller: Caller, more: int = 0) -> None:
    """Check that what the key stores, and `more` bytes besides, is within its limit."""
    if caller.max_stored_bytes is None:
        return
    lock(session, caller.id)
    used = stored_bytes(session, caller.id)
    if used + more > caller.max_stored_bytes:
        raise QuotaError(
            f"This key may store {format_size(caller.max_stored_bytes)}, and would have "
            f"{format_size(used + more)}. Delete datasets, merges or projects."
        )
