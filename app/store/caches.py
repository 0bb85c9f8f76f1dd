"""This machine's caches of tokens, pictures and tensors: their size limit, and removing deleted uploads.

Jobs that read the same uploads share a folder, `cache/jobs/<hash>/`, whose `uploads.json` lists their ids.
Every API process and worker compares those lists with the database, so a deletion reaches each machine, also
one that was switched off at the time. A job holds a shared lock on its folder while it runs.
"""

import fcntl
import hashlib
import json
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select

from app.store.background import run_periodically
from app.store.scratch import remove_abandoned_folders
from app.store.store import Store
from app.store.tables import DatasetRow
from loraworks.errors import writing_to
from loraworks.formats import outputs, token_cache
from loraworks.system.locks import locked

_UPLOADS, _FORMAT_VERSION = "uploads.json", 1
_READ_AT_EACH_STEP = ("images", "teachers", "towers")
_TRIM_SECONDS = 60
_JUST_WRITTEN_SECONDS = 60  # a job maps a token entry into memory right after it has written it


def _root(store: Store) -> Path:
    return store.settings.home / "cache" / "jobs"


@contextmanager
def cache_folder(store: Store, upload_ids: Iterable[str]) -> Iterator[Path]:
    """Yield the folder in which a job that reads these uploads keeps its caches."""
    listed = json.dumps({"format_version": _FORMAT_VERSION, "uploads": sorted(set(upload_ids))})
    root = _root(store)
    folder = root / hashlib.sha256(listed.encode()).hexdigest()[:32]
    with ExitStack() as stack:
        with writing_to(root):
            root.mkdir(parents=True, exist_ok=True)
            with locked(root):
                folder.mkdir(exist_ok=True)
                if _uploads_of(folder) is None:
                    (folder / _UPLOADS).write_text(listed)
                stack.enter_context(locked(folder, fcntl.LOCK_SH))
        yield folder


def start_maintenance(store: Store) -> None:
    seconds = min(10, store.settings.lease_seconds / 2)
    run_periodically(lambda: remove_deleted_uploads(store), seconds)
    run_periodically(lambda: trim(store), min(_TRIM_SECONDS, store.settings.lease_seconds))


def remove_deleted_uploads(store: Store) -> None:
    """Delete what was made from uploads that no longer exist, and the copies that killed processes left."""
    remove_abandoned_folders(store.settings.home)
    if not _root(store).is_dir():
        return
    with locked(_root(store)):
        listed = {folder: _uploads_of(folder) for folder in _root(store).iterdir()}
    wanted = sorted(set().union(*filter(None, listed.values())))
    existing: set[str] = set()
    for first in range(0, len(wanted), 1000):
        with store.database.read() as session:
            query = select(DatasetRow.id).where(DatasetRow.id.in_(wanted[first : first + 1000]))
            existing.update(session.scalars(query))
    for folder, ids in listed.items():
        if ids is None or ids - existing:
            with _if_unused(folder) as unused:
                if unused:
                    outputs.remove(folder)


def _uploads_of(folder: Path) -> set[str] | None:
    """Return None for a list that is damaged or of another version. Its folder may hold any upload's text."""
    with suppress(OSError, ValueError):
        match json.loads((folder / _UPLOADS).read_bytes()):
            case {"format_version": version, "uploads": ids} if version == _FORMAT_VERSION:
                return set(ids)
    return None


@contextmanager
def _if_unused(folder: Path) -> Iterator[bool]:
    """Yield whether no job is using the folder. If none is, none can start to until the block ends."""
    with locked(folder.parent), ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except OSError:
            unused = False
        else:
            unused = True
        yield unused


@dataclass(frozen=True, order=True)
class _Entry:
    used_at: float
    size: int
    path: Path

    @property
    def is_obsolete(self) -> bool:
        """Whether it has not been used for a long time, or may hold the text of a deleted upload.

        The first release did not record which uploads its token entries, `cache/tokens/v1-*`, came from.
        """
        untraceable = self.can_go_while_in_use and self.path.match("cache/tokens/v1-*")
        return untraceable or time.time() - self.used_at > token_cache.UNUSED_DAYS * 86_400

    @property
    def can_go_while_in_use(self) -> bool:
        """A running job keeps its mapping of a deleted token entry, but reads any other at each step."""
        finished = not self.path.name.startswith("partial-")
        settled = time.time() - self.used_at > _JUST_WRITTEN_SECONDS
        return self.path.parent.name == "tokens" and finished and settled


def trim(store: Store) -> None:
    """Delete the entries that are obsolete, and then the least recently used until the rest fit the limit."""
    # `loraworks train`, and services of earlier versions, keep their caches directly in `cache/`.
    shared = _root(store).parent
    entries = sorted(entry for folder in (shared, *_root(store).glob("*")) for entry in _entries(folder))
    # Some entries there have no lock and may be in use, so they cannot go and must not displace others.
    unlocked = [shared / name for name in _READ_AT_EACH_STEP]
    entries = [entry for entry in entries if entry.is_obsolete or entry.path.parent not in unlocked]
    excess = sum(entry.size for entry in entries) - store.settings.max_cache_bytes
    for entry in entries:
        if entry.is_obsolete or excess > 0:
            folder = entry.path.parents[1]
            with _if_unused(folder) as unused:
                if entry.is_obsolete or entry.can_go_while_in_use or (unused and folder != shared):
                    outputs.remove(entry.path)
                    excess -= entry.size


def _entries(folder: Path) -> Iterator[_Entry]:
    """List a folder's entries. Those of images are small files, and there may be very many."""
    for path in (path for name in ("tokens", *_READ_AT_EACH_STEP) for path in folder.glob(f"{name}/*")):
        with suppress(OSError):  # another process has just deleted it
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            else:
                size = status.st_size
            yield _Entry(status.st_mtime, size, path)
