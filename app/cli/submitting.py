"""`loraworks submit`: a job through a service's REST API."""

import os
import secrets
import sys
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import httpx

from app.cli import display
from loraworks import outputs
from loraworks.errors import (
    ConflictError,
    InputError,
    LoraworksError,
    UnavailableError,
    error_from_code,
    first_line,
    writing_to,
)
from loraworks.paths import exists, map_paths
from loraworks.spec import Spec

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 120  # with a service that has answered before, or that says 503


class Api:
    def __init__(self, url: str, key: str | None = None) -> None:
        if key and not (key.isascii() and key.strip().isprintable()):
            raise InputError("The API key has characters that no key has. Copy it again.")
        self._url, self._answered = url.rstrip("/"), False
        headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._client = httpx.Client(timeout=600, trust_env=False, headers=headers)

    def _send(self, method: str, path: str, stream: bool = False, **options: Any) -> httpx.Response:
        """Every request here is safe to repeat, so a restart of the API or its database is waited out."""
        deadline, headers = time.monotonic() + _PATIENCE_SECONDS, {"Idempotency-Key": secrets.token_hex(16)}
        while True:
            try:
                url = f"{self._url}/api/v1{path}"
                request = self._client.build_request(method, url, headers=headers, **options)
                response, self._answered = self._client.send(request, stream=stream), True
                if not response.is_success:
                    response.read()
                if response.status_code != 503 or time.monotonic() > deadline:
                    return response
            except (httpx.TransportError, httpx.InvalidURL) as error:
                if not self._answered or time.monotonic() > deadline:
                    raise InputError(
                        f"No service answers at {self._url} ({first_line(error)}). Start `loraworks serve`, "
                        "or set --url."
                    ) from None
            time.sleep(2)

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        response = self._send(method, path, **options)
        if response.is_success:
            return response
        try:
            found = response.json()["error"]
            raise error_from_code(found["code"], found["message"], found["param"])
        except (ValueError, KeyError, TypeError):
            raise LoraworksError(
                f"{self._url} answered {response.status_code}, and not as loraworks does. Check --url."
            ) from None

    def start(self, spec: Spec) -> str:
        """Local data files are uploaded. Folders are named by their path, for a service on this machine."""
        settings = map_paths(spec.model_dump(mode="json", exclude_unset=True), _absolute)
        places = [
            (settings, "dataset_"),
            (settings, "eval_dataset_"),
            (settings, "class_dataset_"),
            *((entry, "") for group in ("datasets", "evaluations") for entry in settings.get(group) or ()),
        ]
        for group, prefix in places:
            if (path := group.get(f"{prefix}path")) and Path(path).is_file():
                with Path(group.pop(f"{prefix}path")).open("rb") as file:
                    group[f"{prefix}id"] = self.request("POST", "/datasets", files={"file": file}).json()[
                        "id"
                    ]
        project_id: str = self.request("POST", "/projects", json=settings).json()["id"]
        self.request("POST", f"/projects/{project_id}/start")
        return project_id

    def wait(self, project_id: str) -> dict[str, Any]:
        """The completed project's report."""
        with display.progress_bar() as update:
            while True:
                update(now := self.request("GET", f"/projects/{project_id}/progress").json())
                if now["status"] == "completed":
                    return self.request("GET", f"/projects/{project_id}/artifacts/{outputs.REPORT}").json()
                if now["status"] == "failed":
                    raise error_from_code(now["error_code"], now["error_message"])
                if now["status"] == "cancelled":
                    raise LoraworksError(f"The project {project_id} was cancelled.")
                time.sleep(_POLL_SECONDS)

    def download(self, project_id: str, folder: Path) -> None:
        for artifact in self.request("GET", f"/projects/{project_id}/artifacts").json()["data"]:
            target = folder / artifact["path"]
            if target.resolve().is_relative_to(folder.resolve()):
                path = f"/projects/{project_id}/artifacts/{artifact['path']}"
                # In pieces, since a whole model's shard may not fit in memory.
                with closing(self.request("GET", path, stream=True)) as response, writing_to(folder):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with outputs.published(target) as partial, partial.open("wb") as file:
                        try:
                            file.writelines(response.iter_bytes())
                        except httpx.TransportError as error:
                            raise UnavailableError(
                                f"The download of {path} broke off ({first_line(error)}). Fetch it again."
                            ) from None


def _absolute(value: str, param: str) -> str:
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on an unknown user)
    return str(path.absolute()) if exists(path) else value


def submit_job(spec: Spec, url: str, key: str | None, wait: bool, output: Path | None) -> None:
    if output and not wait:
        raise InputError("--output needs the job to finish. Leave --no-wait out.")
    if output and (output / outputs.REPORT).exists():
        raise ConflictError(f"{output} already holds a run. Choose another folder.")
    api = Api(url, key)
    print(project_id := api.start(spec), flush=True)
    if wait:
        report = api.wait(project_id)
        if output:
            api.download(project_id, output)
        with redirect_stdout(sys.stderr):  # stdout has the id alone, for scripts
            display.show_report(report, output or f"{url}/api/v1/projects/{project_id}/artifacts")
