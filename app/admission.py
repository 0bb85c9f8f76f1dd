"""Keeping one key's costly requests from delaying other keys'.

A route that is marked with `@admitted(queue)` serves each key's requests in order, one or two at a time. The
others wait without holding a thread or being read. A key whose own requests use much CPU time is also slowed
down, and a body is parsed and validated off the event loop.
"""

import asyncio
import inspect
import json
import re
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from app.cpu_meter import CpuMeter
from loraworks.errors import InputError, TooLargeError
from loraworks.spec import spec_error
from loraworks.system.sizes import KIB, MIB, format_size

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
T = TypeVar("T")

MAX_JSON_BYTES = 4 * MIB
MAX_BYTES_WITH_PICTURES = 32 * MIB  # base64 makes a file a third larger
_PICTURE = re.compile(rb'"url"\s{0,9}:\s{0,9}"data:[^"]*')
_FREE_CPU_SECONDS = 0.02  # a request that uses less delays nobody, and is not charged
_MAX_CHARGE_SECONDS = 0.5  # longer work, such as copying a large file, mostly runs without the GIL
_WAIT_PER_CPU_SECOND = 4
_BURST_SECONDS = 4  # the waiting that an idle key has in hand


@dataclass(frozen=True)
class Queue:
    """A group of routes whose requests wait for one another, if they come from the same key."""

    name: str
    max_body_bytes: int = MAX_JSON_BYTES
    per_key: int = 2  # requests at once
    in_all: int | None = None  # of all keys together, which take turns once there are more
    takes_pictures: bool = False  # if so, their data URLs do not count towards `max_body_bytes`


SPECS = Queue("specs", 512 * KIB)  # routes that take a spec, or that read or copy its data
REPORTS = Queue("reports", SPECS.max_body_bytes, per_key=1, in_all=6)  # a data report can take minutes
IMPORTS = Queue("imports")  # parsing another trainer's config
LISTINGS = Queue("listings")  # routes whose response grows with what the key has stored
UPLOADS = Queue("uploads")  # moving a received file into storage
DELETIONS = Queue("deletions")
CHAT = Queue("chat", takes_pictures=True)
GRADERS = Queue("graders", SPECS.max_body_bytes, per_key=1, in_all=6)  # each may start a process
PREDICTIONS = Queue("predictions", 512 * KIB, takes_pictures=True)  # tokenised while chats wait
PLAN_WAITS = Queue("plan waits")  # each look at a plan that a request is waiting for


class CallerLeft(InputError):
    """The client has closed its connection, so nobody reads the response."""

    status = 499

    def __init__(self) -> None:
        super().__init__("The request was abandoned.")


@dataclass
class _Line:
    """One key's requests in one queue."""

    slots: asyncio.Semaphore
    ready_at: float = 0


class Admission:
    """A request's permission to run, and whether its caller is still waiting."""

    def __init__(self, line: _Line | None = None) -> None:
        self.caller_left = threading.Event()
        self.cpu, self._line = CpuMeter(), line

    def release(self) -> None:
        """Let the key's next request run. A route that goes on to wait for a long time calls this first."""
        if line := self._line:
            self._line = None
            used = self.cpu.seconds - _FREE_CPU_SECONDS
            wait = _WAIT_PER_CPU_SECOND * min(max(0, used), _MAX_CHARGE_SECONDS)
            line.ready_at = max(line.ready_at, time.monotonic() - _BURST_SECONDS) + wait
            line.slots.release()


_queue_of: dict[Callable[..., Any], Queue] = {}


def admitted(queue: Queue) -> Callable[[Endpoint], Endpoint]:
    """Mark an endpoint as costly. Its router must have `route_class=AdmittedRoute`."""

    def mark(endpoint: Endpoint) -> Endpoint:
        _queue_of[endpoint] = queue
        return endpoint

    return mark


_current: ContextVar[Admission] = ContextVar("admission")


@cache
def _line_of(queue: Queue, key_id: str) -> _Line:
    return _Line(asyncio.Semaphore(queue.per_key))


@cache
def _shared_slots(queue: Queue) -> AbstractAsyncContextManager[None]:
    """Waiters are served in order, and a key has at most `per_key` of them, so keys take turns."""
    return asyncio.Semaphore(queue.in_all) if queue.in_all else nullcontext()


@asynccontextmanager
async def admit(queue: Queue, key_id: str) -> AsyncIterator[Admission]:
    """Wait for the key's earlier requests in this queue, and hold one of its slots until the block ends."""
    line = _line_of(queue, key_id)
    await line.slots.acquire()
    try:
        await asyncio.sleep(max(0, line.ready_at - time.monotonic()))
    except asyncio.CancelledError:
        line.slots.release()
        raise
    token = _current.set(admission := Admission(line))
    try:
        yield admission
    finally:
        admission.release()
        _current.reset(token)


async def run_charged(function: Callable[..., T], *arguments: Any) -> T:
    """Like `run_in_threadpool`, for an admitted async endpoint. The key is charged for the CPU time."""
    return await run_in_threadpool(_current.get().cpu.call, function, *arguments)


class AdmittedRoute(APIRoute):
    """A route that, if its endpoint is marked with `admitted`, reads a request only once it is admitted."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if (queue := _queue_of.get(endpoint)) and not inspect.iscoroutinefunction(endpoint):
            endpoint = admitted(queue)(self._charged(endpoint))
        super().__init__(path, endpoint, **options)

    def _charged(self, endpoint: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an endpoint that runs on a thread, so that the key is charged for its CPU time."""

        def call_and_validate(arguments: dict[str, Any]) -> Any:
            result = endpoint(**arguments)
            if not self.response_field or isinstance(result, Response):
                return result
            # FastAPI would do this on another thread, uncounted. It takes a validated model as it is.
            validated, errors = self.response_field.validate(result)
            return result if errors else validated

        return wraps(endpoint)(lambda **arguments: _current.get().cpu.call(call_and_validate, arguments))

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not (queue := _queue_of.get(self.endpoint)):
            return handle
        body_type = self.body_field and self.body_field.field_info.annotation

        async def admit_and_handle(original: Request) -> Response:
            request = _ValidatingRequest(original, body_type)
            async with admit(queue, request.state.caller.id) as admission:
                request.state.admission = admission
                await _read_body(request, queue)
                watcher = asyncio.create_task(_notice_disconnect(request, admission))
                try:
                    async with _shared_slots(queue):
                        if admission.caller_left.is_set():
                            raise CallerLeft
                        return await admission.cpu.run(handle(request))
                finally:
                    watcher.cancel()

        return admit_and_handle


async def _notice_disconnect(request: Request, admission: Admission) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    admission.caller_left.set()


async def _read_body(request: Request, queue: Queue) -> None:
    """Read even a body that is too large. The server would otherwise discard all of a key's at once."""
    try:
        body = await request.body()
    except ClientDisconnect:
        raise CallerLeft from None
    if len(body) <= queue.max_body_bytes:
        return None
    if queue.takes_pictures:  # this is measured before parsing, which is slow for anything but long strings
        return check_size_without_pictures(len(await run_charged(_PICTURE.sub, b"", body)), queue)
    raise TooLargeError(
        f"The request is larger than this route's limit of {format_size(queue.max_body_bytes)}. Send data to "
        "POST /api/v1/datasets, and shorten long settings such as chat_template and system_prompt."
    )


def check_size_without_pictures(size: int, queue: Queue) -> None:
    if size > queue.max_body_bytes:
        raise TooLargeError(
            f"The request is larger than this route's limit of {format_size(queue.max_body_bytes)}, which "
            "does not count the data URLs of image_url parts. Send less text, or predict on a file."
        )


class _ValidatingRequest(Request):
    """A request that gives FastAPI its body as a validated model, which FastAPI then takes as it is."""

    def __init__(self, request: Request, body_type: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._body_type = body_type

    async def json(self) -> Any:
        return await run_charged(_validated, await self.body(), self._body_type)


def _validated(body: bytes, body_type: Any) -> Any:
    if (value := json.loads(body)) is None:
        return None
    try:
        return _adapter(body_type).validate_python(value)
    except ValidationError as error:
        raise spec_error(error.errors(include_url=False)) from None


_adapter = cache(TypeAdapter)
