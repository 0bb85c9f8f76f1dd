"""Serving the files of the dashboard and of the API reference. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

STATIC = "/static/"

_OWN_FILES_ONLY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob: data:",  # pictures are fetched with the key, or come inside a report
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
# With no policy allowed, the browser refuses every way of turning a string into markup.
_NO_MARKUP = ("require-trusted-types-for 'script'", "trusted-types 'none'")
_HEADERS = {
    "Content-Security-Policy": "; ".join(_OWN_FILES_ONLY + _NO_MARKUP),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def add_dashboard(app: FastAPI) -> None:
    """Serve the dashboard at `/`, and Swagger UI at `/docs`."""
    files = _Files(directory=Path(__file__).with_name("static"))

    async def dashboard(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    async def reference(request: Request) -> Response:
        response = await files.get_response("reference/index.html", request.scope)
        response.headers["Content-Security-Policy"] = "; ".join(_OWN_FILES_ONLY)  # it renders Markdown
        return response

    app.add_route("/", dashboard, include_in_schema=False)
    app.add_route("/docs", reference, include_in_schema=False)
    app.mount(f"{STATIC}swagger-ui", _Files(packages=[("fastapi_swagger", "resources")]))
    app.mount(STATIC.rstrip("/"), files)
