"""The Python client of the REST API."""

import codecs
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from datetime import date, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ConfigDict

from loraworks.client import chats
from loraworks.client.connection import Connection, path_segment
from loraworks.client.sweeps import SweepCalls
from loraworks.errors import (
    ConflictError,
    DataError,
    InputError,
    LoraworksError,
    NotFoundError,
    UnavailableError,
    error_from_code,
    first_line,
    writing_to,
)
from loraworks.formats import outputs
from loraworks.importing.files import read_foreign_config, with_local_paths
from loraworks.importing.schemas import ImportedConfig, Trainer, TrlObjective
from loraworks.publishing.contents import choose_artifact
from loraworks.spec import Spec
from loraworks.spec.export import DEFAULT_QUANTIZATION, ExportFormat, GgufQuantization
from loraworks.spec.grader_runs import GraderResult, GraderRun
from loraworks.spec.paths import exists, map_paths
from loraworks.spec.prediction import BasePredictionOptions, PredictionOptions
from loraworks.system.terminal import progress_bar

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_DOWNLOAD_TRIES = 3
_UNDER_WAY = ("queued", "running", "paused")


class Project(BaseModel):
    """A project as it was when it was fetched. The API's other fields, such as `rank`, are attributes too."""

    model_config = ConfigDict(extra="allow", frozen=True)

    id: str
    name: str | None
    base_model: str
    status: str
    phase: str | None
    progress: float
    current_step: int
    total_steps: int | None
    current_loss: float | None
    eval_loss: float | None
    eta_seconds: float | None
    error_message: str | None
    created_at: datetime
    owner_name: str | None = None

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in ("id", "name", "status", "progress")]


def _id(project: Project | str) -> str:
    return project if isinstance(project, str) else project.id


def _at(project: Project | str) -> str:
    return f"/projects/{path_segment(_id(project))}"


def _job_at(job: Mapping[str, Any]) -> str:
    return (
        f"{_at(job['project_id'])}/jobs/{job['id']}" if "project_id" in job else f"/predictions/{job['id']}"
    )


def _absolute(value: str, param: str) -> str:
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on an unknown user)
    return str(path.absolute()) if exists(path) else value


class Client(SweepCalls):
    """A client of a loraworks service.

    `url` and `key` default to `LORAWORKS_URL` and `LORAWORKS_API_KEY`. If the service is restarting or
    busy, a call retries for `patience` seconds. A refusal is raised as a `LoraworksError`, with its `code`
    and `param`.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *, patience: float = 120) -> None:
        url = url or os.environ.get("LORAWORKS_URL") or "http://127.0.0.1:8000"
        self._connection = Connection(url, key or os.environ.get("LORAWORKS_API_KEY"), patience)
        self.url = self._connection.url

    def request(self, method: str, path: str, *, json: Any = None, params: Any = None) -> Any:
        """Call any route under `/api/v1`, and return its JSON."""
        return self._connection.json(method, f"/api/v1{path}", json=json, params=params)

    def upload(self, path: str | os.PathLike[str]) -> str:
        """Store a data file, and return its id."""
        if os.path.isdir(folder := os.path.expanduser(path)):  # noqa: PTH111, PTH112 (Path's may raise)
            command = shlex.join(["python", "-m", "zipfile", "-c", "data.zip", folder])
            raise DataError(f"{path} is a folder. Name one file, such as the zip that `{command}` makes.")
        try:
            file = Path(path).expanduser().open("rb")
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. Name one file.") from None
        with file:
            return str(self._connection.json("POST", "/api/v1/datasets", files={"file": file})["id"])

    def import_config(
        self,
        path: str | os.PathLike[str],
        *,
        trainer: Trainer | None = None,
        devices: int = 1,
        dataset_info: str | os.PathLike[str] | None = None,
        objective: TrlObjective | None = None,
    ) -> ImportedConfig:
        """Translate a config for Axolotl, LlamaFactory or TRL. Pass the result's `spec` to `create`."""
        file, info = Path(path).expanduser(), Path(dataset_info).expanduser() if dataset_info else None
        body = read_foreign_config(file, trainer, devices, info, objective).model_dump()
        return with_local_paths(ImportedConfig(**self.request("POST", "/config-imports", json=body)), file)

    def grade(
        self,
        grader: Mapping[str, Any],
        answer: str,
        item: Mapping[str, Any] | None = None,
        *,
        tool_calls: Sequence[Mapping[str, Any]] = (),
    ) -> GraderResult:
        """Try a grader on one answer to the row `item`, and return its `reward`, `parts` and `error`."""
        given = {"grader": grader, "model_sample": answer, "item": item or {}, "tool_calls": tool_calls}
        body = GraderRun.parse(given).model_dump(mode="json", exclude_unset=True)
        return GraderResult(**self.request("POST", "/graders/run", json=body))

    def create(self, spec: Spec | Mapping[str, Any] | None = None, /, **settings: Any) -> Project:
        """Create a project from a spec, without starting it.

        Data files on this machine are uploaded. Any other path must exist on the service's machine.
        """
        given = spec.model_dump(exclude_unset=True) if isinstance(spec, Spec) else dict(spec or {})
        body = self._with_uploads(Spec.parse(given | settings))
        return Project(**self.request("POST", "/projects", json=body))

    def clone(self, project: Project | str, /, **changes: Any) -> Project:
        """Create a project with another's spec and these changes, without starting it."""
        return Project(**self.request("POST", f"{_at(project)}/clone", json=changes))

    def _with_uploads(self, spec: Spec) -> dict[str, Any]:
        """Upload the spec's files that are on this machine, and return it as JSON with their ids."""
        body = map_paths(spec.model_dump(mode="json", exclude_unset=True), _absolute)
        for group in (body, *(body.get("datasets") or ()), *body.get("evaluations", ())):
            for name in [name for name in group if name == "path" or name.endswith("dataset_path")]:
                if os.path.isfile(group[name] or ""):  # noqa: PTH113 (Path's raises on a long name)
                    group[f"{name.removesuffix('path')}id"] = self.upload(group.pop(name))
        return body

    def get(self, project: Project | str) -> Project:
        return Project(**self.request("GET", _at(project)))

    def projects(self, status: str | None = None) -> Iterator[Project]:
        """Yield the projects, the newest first. Pages are fetched as they are needed."""
        for each in self._pages("/projects", {"status": status} if status else {}):
            yield Project(**each)

    def start(self, project: Project | str) -> Project:
        """Queue a project. One that is paused, failed or cancelled resumes from its last checkpoint."""
        return Project(**self.request("POST", f"{_at(project)}/start"))

    def pause(self, project: Project | str) -> Project:
        return Project(**self.request("POST", f"{_at(project)}/pause"))

    def cancel(self, project: Project | str) -> Project:
        """Cancel a project.

        Its status becomes `cancelled` once its trainer has ended, within five seconds.
        """
        return Project(**self.request("POST", f"{_at(project)}/cancel"))

    def progress(
        self, project: Project | str, *, wait: float = 0, after: str | None = None
    ) -> dict[str, Any]:
        """Return the project's progress. With `wait`, first wait up to that many seconds for a change.

        Pass the last result's `version` as `after`, so that a change between two calls is not missed.
        """
        params = {name: value for name, value in {"wait": wait, "after": after}.items() if value}
        response = self._connection.send("GET", f"/api/v1{_at(project)}/progress", params=params)
        return {**response.json(), "version": response.headers.get("X-Progress-Version")}

    def wait(
        self, project: Project | str, *, timeout: float | None = None, progress: bool = True
    ) -> dict[str, Any]:
        """Wait until a project has completed, with a progress bar on stderr, and return its report.

        Raises the job's own error if it fails, and `TimeoutError` after `timeout` seconds.
        """
        started, name = time.monotonic(), _id(project)
        with progress_bar() if progress else nullcontext(lambda now: None) as show:
            while (now := self.request("GET", f"{_at(project)}/progress"))["status"] in _UNDER_WAY:
                show(now)
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise TimeoutError(f"The project {name} is still {now['status']} after {timeout:g} s.")
                time.sleep(_POLL_SECONDS)
            show(now)
        if now["status"] == "created":
            raise ConflictError(f"The project {name} has not been started. Call start first.")
        if now["status"] == "failed":
            raise error_from_code(now["error_code"], now["error_message"])
        if now["status"] == "cancelled":
            raise LoraworksError(f"The project {name} was cancelled.")
        return dict(self.request("GET", f"{_at(project)}/artifacts/{outputs.REPORT}"))

    def logs(self, project: Project | str, *, follow: bool = False) -> Iterator[str]:
        """Yield the lines of a project's log. With `follow`, go on until the project has ended."""
        offset, rest, decoder = 0, "", codecs.getincrementaldecoder("utf-8")("replace")
        while True:
            # Asked first, so that the log that is read next is whole if the project has ended.
            going = follow and self.request("GET", f"{_at(project)}/progress")["status"] in _UNDER_WAY
            found = self._connection.send("GET", f"/api/v1{_at(project)}/logs", params={"offset": offset})
            offset += len(found.content)
            *lines, rest = (rest + decoder.decode(found.content)).split("\n")
            yield from lines
            if going:
                time.sleep(_POLL_SECONDS)
            elif not found.content:
                break
        yield from filter(None, [rest])

    def predict(
        self, project: Project | str, inputs: Sequence[Any], *, top_labels: int = 100
    ) -> list[dict[str, Any]]:
        """Return each head's prediction for a few inputs, as `load().predict(probabilities=True)` does."""
        if isinstance(inputs, str):
            raise DataError("predict takes a list of inputs. Pass [text] for a single one.")
        inputs = list(inputs)
        for index, each in enumerate(inputs):
            if isinstance(each, float):  # such as pandas' NaN for an empty cell, which JSON cannot carry
                raise DataError(f"inputs.{index} is {each}, and not a text. Leave it out, or give its text.")
        body = {"inputs": inputs, "top_labels": top_labels}
        found = self.request("POST", f"{_at(project)}/predict", json=body)
        if found["truncated"]:
            log.warning("The inputs at %s were truncated to the run's max_seq_length.", found["truncated"])
        return list(found["data"])

    def predict_file(
        self,
        project: Project | str,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        progress: bool = True,
        **options: Any,
    ) -> dict[str, Any]:
        """Predict on every row of a file, write it to `output` with the new columns, and return a summary.

        `options` are those of `POST /projects/{id}/predictions`. The upload and the job are deleted
        afterwards. If this call is interrupted, the job goes on, and its file is among the artifacts.
        """
        return self._predict_file(
            f"{_at(project)}/predictions", PredictionOptions.parse(options), path, output, progress
        )

    def predict_with_base_model(
        self,
        base_model: str | os.PathLike[str],
        path: str | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        progress: bool = True,
        **options: Any,
    ) -> dict[str, Any]:
        """Do what `predict_file` does, with a model on the hub or in a folder on the service's machine.

        `options` are those of `POST /predictions`.
        """
        parsed = BasePredictionOptions.parse(options | {"base_model": _absolute(os.fspath(base_model), "")})
        return self._predict_file("/predictions", parsed, path, output, progress)

    def _predict_file(
        self,
        route: str,
        options: PredictionOptions,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str],
        progress: bool,
    ) -> dict[str, Any]:
        target = Path(output).expanduser()
        body = options.for_file(target.name).model_dump(mode="json")
        if target.exists():
            raise ConflictError(f"{target} exists already. Delete it, or choose another name.")
        upload = self.upload(path)
        try:
            job = self.request("POST", route, json=body | {"dataset_id": upload})
            with progress_bar(counts_rows=True) if progress else nullcontext(lambda now: None) as show:
                result = self._wait_for_job(job, show)
        except InputError:
            self.request("DELETE", f"/datasets/{upload}")
            raise
        file = f"{_job_at(job)}/file"
        if "project_id" in job:
            file = f"{_at(job['project_id'])}/artifacts/{job['id']}/{quote(result['file'])}"
        with writing_to(target.parent):
            self._fetch(f"/api/v1{file}", target)
        self.request("DELETE", _job_at(job))
        self.request("DELETE", f"/datasets/{upload}")
        return result | {"file": target.name}

    def _wait_for_job(self, job: dict[str, Any], show: Callable[[Mapping[str, Any]], None]) -> dict[str, Any]:
        """Wait until a follow-up job or a prediction has ended. Return its result, or raise its error."""
        while job["status"] in _UNDER_WAY:
            show(job)
            time.sleep(_POLL_SECONDS)
            job = self.request("GET", _job_at(job))
        if job["status"] == "failed":
            raise error_from_code(job["error_code"], job["error_message"])
        if job["status"] == "cancelled":
            raise LoraworksError(f"The job {job['id']} was cancelled.")
        return dict(job["result"])

    def evaluation_rows(
        self, project: Project | str, name: str, *, job: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of an evaluation, wrong ones first. `job` is an evaluation job's id."""
        path = f"{_at(project)}/evaluations/{path_segment(name)}/rows"
        return self._pages(path, {"job_id": job} if job else {})

    def graded_answers(self, project: Project | str, *, after: int = 0) -> Iterator[dict[str, Any]]:
        """Yield a prompt with a few graded answers, for each step of a GRPO run after the step `after`."""
        return self._pages(f"{_at(project)}/graded-answers", {"after": str(after)}, cursor="step")

    def artifacts(self, project: Project | str) -> list[str]:
        """Return the paths of the files that `download` can fetch."""
        return [each["path"] for each in self.request("GET", f"{_at(project)}/artifacts")["data"]]

    def download(
        self, project: Project | str, folder: str | os.PathLike[str], only: str | None = None
    ) -> list[Path]:
        """Download a project's artifacts, or `only` one file or folder. Existing files are replaced."""
        folder, under = Path(folder).expanduser(), f"{only.strip('/')}/" if only else ""
        names = self.artifacts(project)
        wanted = [name for name in names if f"{name}/".startswith(under)]
        if not wanted:
            tops = ", ".join(sorted({name.partition("/")[0] for name in names})) or "none yet"
            raise NotFoundError(f"The project has no artifact {only or 'to download'}. It has {tops}.")
        for name in wanted:
            if name.startswith("/") or ".." in name.split("/"):
                raise LoraworksError(f"{self.url} names a file outside the folder. Check the address.")
            with writing_to(folder):
                self._fetch(f"/api/v1{_at(project)}/artifacts/{quote(name)}", folder / name)
        return [folder / name for name in wanted]

    def _fetch(self, path: str, target: Path) -> None:
        """Stream one file to disk, since a whole model's shard may not fit in memory."""
        target.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(_DOWNLOAD_TRIES):
            try:
                with (
                    closing(self._connection.send("GET", path, stream=True)) as response,
                    outputs.published(target) as partial,
                    partial.open("wb") as file,
                ):
                    return file.writelines(response.iter_bytes())
            except httpx.TransportError as error:
                cause = first_line(error)
        raise UnavailableError(f"The download of {target.name} broke off ({cause}). Fetch it again.")

    def export(
        self,
        project: Project | str,
        folder: str | os.PathLike[str] | None = None,
        *,
        format: ExportFormat = "gguf",
        quantization: GgufQuantization = DEFAULT_QUANTIZATION,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Export a completed project for llama.cpp and Ollama. Return the job's result, with its `job_id`.

        The files stay among the project's artifacts. With `folder`, they are also downloaded into it.
        """
        target = Path(folder).expanduser() if folder else None
        if target and (target.is_file() or any(target.glob("*"))):
            raise ConflictError(f"{target} is not empty. Choose a new folder for the export.")
        job = self.request(
            "POST", f"{_at(project)}/exports", json={"format": format, "quantization": quantization}
        )
        with progress_bar() if progress else nullcontext(lambda now: None) as show:
            result = self._wait_for_job(job, show)
        if target:
            with writing_to(target), outputs.published(target.resolve()) as partial:
                for path in self.download(project, partial, f"{job['id']}/{outputs.GGUF}"):
                    path.rename(partial / path.name)
                outputs.remove(partial / job["id"])
        return result | {"job_id": job["id"]}

    def push(
        self,
        project: Project | str,
        repository: str,
        *,
        artifact: str | None = None,
        private: bool = True,
        base_model: str | None = None,
        token: str | None = None,
    ) -> dict[str, Any]:
        """Send a project's result to a hub, from this machine. The service never sees `token`.

        `artifact` is `merged` or `gguf` for the newest of that kind, or the id of a merge or an export.
        `base_model` is the hub's id for a base that was a local folder.
        """
        from loraworks.publishing.upload import Repository  # huggingface_hub is slow to import

        hub = Repository(repository, private=private, token=token)
        jobs = [job["id"] for job in self.request("GET", f"{_at(project)}/jobs")["data"]]
        path = choose_artifact(artifact, self.artifacts(project), jobs)
        with TemporaryDirectory(prefix="loraworks-push-") as scratch:
            self.download(project, scratch, path)
            folder = Path(scratch, path)
            return asdict(hub.push(folder if folder.is_dir() else folder.parent, base_model))

    def plans(self) -> Iterator[dict[str, Any]]:
        """List the plans of the last day, the newest first."""
        return self._pages("/plans", {})

    def current_key(self) -> dict[str, Any]:
        """Return this key's name and limits under `key`, and how many jobs and bytes it has now."""
        return dict(self.request("GET", "/keys/current"))

    def usage(self, since: date | str | None = None, until: date | str | None = None) -> list[dict[str, Any]]:
        """Return this key's device-seconds and tokens, or every key's for an admin. Days are inclusive."""
        params = {name: str(day) for name, day in {"since": since, "until": until}.items() if day}
        return list(self.request("GET", "/usage", params=params)["data"])

    def _pages(self, path: str, params: dict[str, str], cursor: str = "id") -> Iterator[dict[str, Any]]:
        while True:
            page = self.request("GET", path, params=params)
            yield from page["data"]
            if not page["has_more"]:
                return
            params = params | {"after": page["data"][-1][cursor]}

    def chat(self, model: Project | str, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Return a completed project's answer. `options` are those of `/v1/chat/completions`.

        In all three chat methods, `images` lists picture files, which go ahead of the last message's text.
        """
        return "".join(self.chat_stream(model, messages, **options))

    def chat_completion(
        self, model: Project | str, messages: str | Sequence[Mapping[str, Any]], **options: Any
    ) -> dict[str, Any]:
        """Return OpenAI's whole chat completion, which has the tool calls, `logprobs` and all `n` choices."""
        body = chats.request_body(_id(model), messages, options) | {"stream": False}
        return self._connection.json("POST", "/v1/chat/completions", patient=False, json=body)

    def chat_stream(
        self,
        model: Project | str,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        on_reasoning: Callable[[str], None] | None = None,
        on_tool_call: Callable[[dict[str, Any]], None] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the answer in parts as it is generated. Closing the iterator stops the model.

        A thinking model's reasoning is not part of the answer. `on_reasoning` is called with each part of
        it, and `on_tool_call` with each tool call.
        """
        chats.refuse_what_text_would_lose(options, takes_calls=bool(on_tool_call))
        body = chats.request_body(_id(model), messages, options) | {"stream": True}
        response = self._connection.send(
            "POST", "/v1/chat/completions", stream=True, patient=False, json=body
        )
        yield from chats.read_stream(response, on_reasoning, on_tool_call)

    def close(self) -> None:
        self._connection.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
