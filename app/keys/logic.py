"""Creating, finding, changing and revoking keys. Only a key's hash is stored."""

import hashlib
import secrets
from dataclasses import fields
from datetime import date

from sqlalchemy import bindparam, func, or_, select
from sqlalchemy.orm import Session

from app.context import Caller
from app.keys.schemas import KeyLimits, KeyUsage, NewKey
from app.store import disk, jobs, usage
from app.store.database import Database, lock, now
from app.store.tables import NO_KEY, KeyRow
from loraworks.errors import ConflictError, InputError, NotFoundError, UnauthorizedError

UNKNOWN_KEY = "The key is unknown or revoked. Ask the service's operator for another."
_LIVE = KeyRow.revoked_at.is_(None)
_CALLERS = select(*(getattr(KeyRow, field.name) for field in fields(Caller))).where(_LIVE)
_CALLER = _CALLERS.where(KeyRow.sha256 == bindparam("sha256"))
_ANY = select(KeyRow.number).limit(1)


def _hashed(secret: str) -> str:
    # A key is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def create(database: Database, asked: NewKey) -> tuple[KeyRow, str]:
    secret = f"lw-{secrets.token_urlsafe(32)}"
    with database.write() as session:
        lock(session, "keys")
        if session.scalar(select(KeyRow.id).where(KeyRow.name == asked.name, _LIVE)):
            raise ConflictError(
                f'A key named "{asked.name}" exists. Revoke it, or choose another name.', "name"
            )
        key = KeyRow(
            id=f"key-{secrets.token_hex(12)}", sha256=_hashed(secret), created_at=now(), **vars(asked)
        )
        session.add(key)
        session.flush()
        session.refresh(key)
    return key, secret


def _find_and_lock(session: Session, id_or_name: str) -> KeyRow:
    """Return the key with this id, or else the newest one with this name."""
    named = select(KeyRow).where(or_(KeyRow.id == id_or_name, KeyRow.name == id_or_name))
    best = named.order_by(KeyRow.id != id_or_name, KeyRow.number.desc()).limit(1)
    if key := session.scalar(best.with_for_update()):
        return key
    raise NotFoundError(f'There is no key "{id_or_name[:100]}". `loraworks keys list` shows them.', "id")


def change_limits(database: Database, id_or_name: str, limits: KeyLimits) -> KeyRow:
    """Set the limits that were given, and leave the others as they are."""
    with database.write() as session:
        key = _find_and_lock(session, id_or_name)
        if key.revoked_at or key.metrics_only:
            reason = "is revoked" if key.revoked_at else "can only read the metrics"
            raise ConflictError(f'The key "{key.name}" {reason}, so limits do not apply to it.', "id")
        for name in limits.model_fields_set:
            setattr(key, name, getattr(limits, name))
        if key.max_running_jobs is not None:
            jobs.hide_from_first_release(session, key.id)
        return key


def revoke(database: Database, id_or_name: str) -> tuple[KeyRow, int]:
    """Revoke a key and cancel its queued jobs. Return the key, and how many jobs were cancelled."""
    return disk.using_reserve(database, lambda: _revoke(database, id_or_name))


def _revoke(database: Database, id_or_name: str) -> tuple[KeyRow, int]:
    with database.write() as session:
        key = _find_and_lock(session, id_or_name)
        key.revoked_at = func.coalesce(KeyRow.revoked_at, now())
        cancelled = jobs.cancel_queued(session, key.id)
        session.flush()
        session.refresh(key)
        return key, cancelled


def any_exists(database: Database) -> bool:
    """Say whether there is a key. Revoked ones count, so revoking the last does not open the service."""
    with database.connect() as connection:
        return connection.scalar(_ANY) is not None


def caller_with(database: Database, secret: str) -> Caller | None:
    with database.connect() as connection:
        row = connection.execute(_CALLER, {"sha256": _hashed(secret)}).first()
    return Caller(*row) if row else None


def caller_of(database: Database, owner: str) -> Caller | None:
    """Return the caller on whose behalf the service acts for an owner, or None if its key is revoked."""
    if owner == NO_KEY:
        return Caller(NO_KEY, admin=True)
    with database.connect() as connection:
        row = connection.execute(_CALLERS.where(KeyRow.id == owner)).first()
    return Caller(*row) if row else None


def still_valid(database: Database, ids: set[str]) -> set[str]:
    """Return the ids of those callers whose requests would still be accepted."""
    with database.connect() as connection:
        if connection.scalar(_ANY) is None:
            return ids & {NO_KEY}
        return set(connection.scalars(select(KeyRow.id).where(KeyRow.id.in_(ids), _LIVE)))


def require_valid(database: Database, caller: Caller) -> None:
    """Refuse a caller whose key has been revoked since the request began."""
    if not still_valid(database, {caller.id}):
        raise UnauthorizedError(UNKNOWN_KEY)


def all_keys(session: Session) -> list[KeyRow]:
    return list(session.scalars(select(KeyRow).order_by(KeyRow.number.desc())))


def owner_names(session: Session, caller: Caller, owners: set[str]) -> dict[str, str]:
    """Return the names of the keys with these ids. Any caller but an admin sees one owner, and gets none."""
    if not caller.admin:
        return {}
    return {key.id: key.name for key in session.scalars(select(KeyRow).where(KeyRow.id.in_(owners)))}


def usage_of(session: Session, caller: Caller, since: date | None, until: date | None) -> list[KeyUsage]:
    """Return the usage of each key that the caller may see, the largest first."""
    if since and until and since > until:
        raise InputError(f"since is {since}, which is after until, {until}. Swap them.", "since")
    totals = usage.totals(session, caller.owner_filter, since, until)
    visible = select(KeyRow) if caller.admin else select(KeyRow).where(KeyRow.id == caller.id)
    keys = {key.id: key for key in session.scalars(visible)}
    for key in keys.values():
        if not (key.revoked_at or key.metrics_only):
            totals.setdefault(key.id, usage.Totals())
    found = [
        KeyUsage(
            key_id=owner or None,
            name=keys[owner].name if owner in keys else None,
            device_seconds=round(sum(total.seconds_by_device.values()), 3),
            tokens=total.tokens,
            devices={name: round(seconds, 3) for name, seconds in sorted(total.seconds_by_device.items())},
        )
        for owner, total in totals.items()
    ]
    return sorted(found, key=lambda each: (-each.device_seconds, each.name or ""))
