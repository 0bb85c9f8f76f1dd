"""Making a create request safe to send again."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from app.store.database import Database, lock
from app.store.tables import DatasetRow, ProjectRow, SweepRow
from loraworks.errors import ConflictError

Row = TypeVar("Row", ProjectRow, DatasetRow, SweepRow)
RowWithSpec = TypeVar("RowWithSpec", ProjectRow, SweepRow)


def find_by_idempotency_key(session: Session, table: type[Row], owner: str, key: str | None) -> Row | None:
    """Return the row that an earlier request with this key created, if there is one.

    In a transaction, a second request with the same key waits here until the first has ended.
    """
    if key is None:
        return None
    lock(session, f"{owner} {key}")
    return session.scalar(select(table).where(table.owner == owner, table.idempotency_key == key))


def reused_key(made: str) -> ConflictError:
    return ConflictError(
        f"This Idempotency-Key made {made}, from another request. Use a new one.", "Idempotency-Key"
    )


@contextmanager
def created_once(
    database: Database,
    table: type[RowWithSpec],
    owner: str,
    key: str | None,
    asked: BaseModel,
    *,
    check: Callable[[], None],
    add: Callable[[Session], RowWithSpec],
) -> Iterator[tuple[Session, RowWithSpec]]:
    """Yield an open transaction and the request's row, which `add` inserts unless the request is a repeat.

    `check` may be slow, so it runs before the transaction. A repeat is not checked again.
    """
    text = json.dumps(asked.model_dump(mode="json", exclude_unset=True), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest() if key else None
    with database.read() as session:
        is_repeat = find_by_idempotency_key(session, table, owner, key)
    if not is_repeat:
        check()
    with database.write() as session:
        if not (row := find_by_idempotency_key(session, table, owner, key)):
            row = add(session)
            row.idempotency_key, row.request_sha256 = key, digest
            session.flush()
        if row.request_sha256 != digest:
            raise reused_key(row.id)
        yield session, row
