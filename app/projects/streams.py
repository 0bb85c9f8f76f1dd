"""An API process's open event streams. One look at the database, twice a second, serves them all."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from app.context import Caller
from app.keys import logic as keys
from app.projects import events, progress, schemas
from app.projects.events import Cursor
from app.store import jobs, places
from app.store.upkeep import Store
from loraworks.errors import BusyError, StorageError

log = logging.getLogger(__name__)

STREAMS_A_KEY = 500
_LOOK_SECONDS = 0.5
_QUIET_SECONDS = 15  # proxies close a connection that has been silent for long


@dataclass(frozen=True)
class Sight:
    """A project's row at one time. Its files are read again only when this changes."""

    owner: str
    status: str
    progress: str  # as JSON
    place: str | None
    stored_bytes: int
    # Streams that have come equally far share one reading.
    readings: dict[Cursor | None, asyncio.Future[tuple[str, Cursor]]] = field(
        default_factory=dict, compare=False
    )


@dataclass(eq=False)
class _Stream:
    project_id: str
    caller: Caller
    sight: Sight | None  # None once it must end
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Streams:
    def __init__(self, store: Store) -> None:
        self.closing: Callable[[], bool] = lambda: False  # a server that stops waits for its connections
        self._store = store
        self._open: set[_Stream] = set()
        self._by_key: Counter[str] = Counter()
        self._sights: dict[str, Sight] = {}
        self._watching: asyncio.Task[None] | None = None
        # Threads of their own, and few, so that no poll waits behind them.
        self._readers = ThreadPoolExecutor(3, "streams")

    async def first_sight(self, project_id: str, caller: Caller) -> Sight | None:
        """None if the caller has no such project."""
        sight = (await asyncio.to_thread(self._look, [project_id])).get(project_id)
        if not sight or caller.only not in (None, sight.owner):
            return None
        if self._by_key[caller.id] >= STREAMS_A_KEY:
            raise BusyError(
                f"A key may have {STREAMS_A_KEY} event streams open. Close some, or poll /progress."
            )
        return sight

    async def follow(
        self, project_id: str, caller: Caller, sight: Sight, cursor: Cursor | None, seconds: float
    ) -> AsyncIterator[str]:
        stream = _Stream(project_id, caller, self._shared(project_id, sight))
        self._open.add(stream)
        self._by_key[caller.id] += 1
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            with suppress(StorageError):  # the reader comes back, and is then told
                async for text in self._texts(stream, cursor, time.monotonic() + seconds):
                    yield text
        finally:
            self._open.discard(stream)
            self._by_key[caller.id] -= 1

    async def _texts(self, stream: _Stream, cursor: Cursor | None, deadline: float) -> AsyncIterator[str]:
        told = None
        while sight := stream.sight:
            stream.woken.clear()
            text, cursor = await self._reading(sight, cursor)
            if sight.progress != told:
                text += events.event("progress", told := sight.progress, cursor)
            if ended := sight.status in jobs.ENDED:
                text += events.event("end", "{}", cursor)
            yield text or ":\n\n"
            if ended or (left := deadline - time.monotonic()) <= 0:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, _QUIET_SECONDS)):
                    await stream.woken.wait()

    async def _reading(self, sight: Sight, cursor: Cursor | None) -> tuple[str, Cursor]:
        if cursor not in sight.readings:
            reading = self._readers.submit(events.since, self._store.storage, sight.place, cursor)
            sight.readings[cursor] = asyncio.wrap_future(reading)
        try:
            return await asyncio.shield(sight.readings[cursor])
        except StorageError:
            sight.readings.pop(cursor, None)
            raise
        finally:
            if len(sight.readings) > 16:  # a paused project's sight lasts, whatever ids its readers bring
                del sight.readings[next(iter(sight.readings))]

    def _shared(self, project_id: str, sight: Sight) -> Sight:
        if self._sights.get(project_id) != sight:
            self._sights[project_id] = sight
        return self._sights[project_id]

    def _look(self, project_ids: Collection[str]) -> dict[str, Sight]:
        return {
            row.project_id: Sight(
                row.owner,
                row.state,
                schemas.Progress(**so_far).model_dump_json(),
                row.folder and places.of_project(row.project_id, row.folder),
                row.stored_bytes,
            )
            for row, so_far in progress.of_projects(self._store.database, project_ids)
        }

    async def _watch(self) -> None:
        while self._open:
            await asyncio.sleep(_LOOK_SECONDS)
            streams, sights, allowed = list(self._open), {}, set[str]()
            try:
                if not self.closing():
                    sights = await asyncio.to_thread(self._look, {each.project_id for each in streams})
                    callers = {each.caller.id for each in streams}
                    allowed = await asyncio.to_thread(keys.still_valid, self._store.database, callers)
            except Exception as error:
                log.warning("The event streams are closed: %s", error, exc_info=error)
            self._sights = {name: self._shared(name, sight) for name, sight in sights.items()}
            for stream in streams:
                sight = self._sights.get(stream.project_id) if stream.caller.id in allowed else None
                if sight is not stream.sight:
                    stream.sight = sight
                    stream.woken.set()
        self._sights = {}
