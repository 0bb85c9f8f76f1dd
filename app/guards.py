"""Middleware that checks a request's key and limits its size, before any route reads the body."""

import ipaddress
import re
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.admission import MAX_BYTES_WITH_PICTURES, MAX_JSON_BYTES
from app.context import Caller
from app.dashboard.routes import STATIC
from app.keys import logic as keys
from app.responses import error_response
from app.store.store import Store
from app.store.tables import NO_KEY
from loraworks.errors import ForbiddenError, LoraworksError, TooLargeError, UnauthorizedError
from loraworks.system.sizes import KIB, format_size

OPEN_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")
MULTIPART_ROOM = 16 * KIB
_TAKES_PICTURES = re.compile("/v1/chat/completions|/api/v1/projects/[^/]+/predict")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class RequestGuard:
    def __init__(self, app: ASGIApp, store: Store) -> None:
        self._app, self._max_upload_bytes = app, store.settings.max_upload_bytes
        self._database, self._keys_exist = store.database, False

    def _caller(self, scope: Scope, headers: Headers) -> Caller:
        self._keys_exist = self._keys_exist or keys.any_exists(self._database)
        # The address is looked at too, in case the database was replaced by one with no keys.
        if not self._keys_exist and is_loopback((scope.get("server") or [""])[0]):
            _refuse_web_pages(headers)
            return Caller(NO_KEY, admin=True)
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError(
                "Send a key, in the header `Authorization: Bearer KEY`. `loraworks keys create` makes one."
            )
        if not (caller := keys.caller_with(self._database, secret.strip())):
            raise UnauthorizedError(keys.UNKNOWN_KEY)
        if caller.metrics_only and scope["path"] != "/metrics":
            raise ForbiddenError("This key can only read /metrics. Ask the service's operator for another.")
        return caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS or scope["path"].startswith(STATIC):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if scope["path"] in ("/api/v1/datasets", "/v1/files"):
            limit = self._max_upload_bytes
            fix = "Compress it, use dataset_path, or raise LORAWORKS_MAX_UPLOAD_BYTES."
            allowed = limit + MULTIPART_ROOM
        elif _TAKES_PICTURES.fullmatch(scope["path"]):
            limit = allowed = MAX_BYTES_WITH_PICTURES
            fix = "Scale its pictures down, or send fewer."
        else:
            limit, allowed, fix = MAX_JSON_BYTES, MAX_JSON_BYTES, "Send data to POST /api/v1/datasets."
        too_large = TooLargeError(f"The request is larger than the limit of {format_size(limit)}. {fix}")
        try:
            scope.setdefault("state", {})["caller"] = await run_in_threadpool(self._caller, scope, headers)
            if int(headers.get("content-length", 0)) > allowed:
                raise too_large
        except LoraworksError as error:
            return await error_response(error)(scope, receive, send)

        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > allowed:
                raise too_large
            return message

        return await self._app(scope, counted, send)


def _refuse_web_pages(headers: Headers) -> None:
    """Refuse requests from other sites' pages, which must not drive the API while it needs no key.

    A page can point its own host name at 127.0.0.1, which shows in Host, or post across sites, which shows in
    Origin.
    """
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        raise ForbiddenError(
            "The Host header must be localhost or a loopback address. Call http://127.0.0.1."
        )
    if origin is not None and origin != f"http://{host}":
        raise ForbiddenError("Requests from other web pages are refused. Leave the Origin header out.")
