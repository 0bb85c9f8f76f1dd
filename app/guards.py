"""Checks on every request, before any route: who may call, and how much they may send."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.responses import error_response
from loraworks.errors import ForbiddenError, LoraworksError, TooLargeError
from loraworks.sizes import KIB, MIB, format_size

MAX_JSON_BYTES = 4 * MIB
_MULTIPART_ROOM = 16 * KIB


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guards:
    def __init__(self, app: ASGIApp, max_upload_bytes: int) -> None:
        self._app, self._max_upload_bytes = app, max_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if scope["path"] == "/api/v1/datasets":
            limit, fix = (
                self._max_upload_bytes,
                "Compress it, use dataset_path, or raise LORAWORKS_MAX_UPLOAD_BYTES.",
            )
            allowed = limit + _MULTIPART_ROOM
        else:
            limit, allowed, fix = MAX_JSON_BYTES, MAX_JSON_BYTES, "Send data to POST /api/v1/datasets."
        too_large = TooLargeError(f"The request is larger than the limit of {format_size(limit)}. {fix}")
        refusal = _foreign(headers) or (
            too_large if int(headers.get("content-length", 0)) > allowed else None
        )
        if refusal:
            return await error_response(refusal)(scope, receive, send)

        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > allowed:
                raise too_large
            return message

        return await self._app(scope, counted, send)


def _foreign(headers: Headers) -> LoraworksError | None:
    """There is no key on loopback, so a web page must not be able to drive the API.

    A page can point its own name at 127.0.0.1, which shows in Host, or post across sites, which
    shows in Origin.
    """
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        return ForbiddenError(
            "The Host header must be localhost or a loopback address. Call http://127.0.0.1."
        )
    if origin is not None and origin != f"http://{host}":
        return ForbiddenError("Requests from other web pages are refused. Leave the Origin header out.")
    return None
