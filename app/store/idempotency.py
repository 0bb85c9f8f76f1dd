"""Making a create request safe to send again."""

from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.store.database import lock
from app.store.tables import Dataset, Project

Made = TypeVar("Made", Project, Dataset)


def made_before(session: Session, table: type[Made], owner: str, key: str | None) -> Made | None:
    """In a transaction, a second request with the same key waits here until the first has ended."""
    if key is None:
        return None
    lock(session, f"{owner} {key}")
    return session.scalar(select(table).where(table.owner == owner, table.idempotency_key == key))
