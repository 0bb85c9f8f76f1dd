"""The service's settings, from `LORAWORKS_*` environment variables. None is required."""

import base64
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app.worker_pools import WorkerPool
from loraworks.errors import InputError
from loraworks.spec.paths import default_home
from loraworks.system.sizes import GIB, parse_size

_S3_OPTIONS = {"endpoint_url", "region"}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="LORAWORKS_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    home: Path = Field(default_factory=default_home)
    """Holds the token cache and running jobs, and by default all else. Default: `~/.loraworks`."""
    database_url: str | None = Field(None, repr=False)
    """`postgresql://user:password@host/name` or `sqlite:///file`. Default: `loraworks.db` in the home."""
    broker_url: str | None = Field(None, repr=False)
    """`redis://` or `rediss://`, through which Celery wakes workers. Without it they only poll."""
    storage_url: str | None = Field(None, repr=False)
    """A shared folder, or `s3://bucket/prefix?endpoint_url=…&region=…`. Default: the home."""
    data_roots: Annotated[list[Path], NoDecode] = Field(default_factory=lambda: [Path.cwd()])
    """Folders that requests may name paths in, separated as in PATH. Default: the working folder."""
    lease_seconds: float = Field(60, ge=1, le=86_400)
    """How long a job stays with a worker that has gone silent."""
    max_crashes: int = Field(5, ge=1)
    """A job fails when this many of its attempts have crashed."""
    hang_seconds: float = Field(3600, ge=1)
    """A trainer that reports nothing for this long is killed, which counts as a crash."""
    max_upload_bytes: int = Field(10 * GIB, ge=1)
    """The largest upload: bytes, or a size such as `2GiB`."""
    max_cache_bytes: int = Field(20 * GIB, ge=0)
    """The most that this machine's caches of tokens and image latents keep: bytes, or a size."""
    poll_seconds: float | None = Field(None, gt=0, le=86_400)
    """How often an idle worker looks for jobs. Default: 5 with a broker, 1 without, 0.25 on SQLite."""
    device_memory: int | None = Field(None, ge=1, le=2**60)
    """The most that a job may use of one of this worker's devices: bytes, or a size. Default: all."""
    worker_pools: Annotated[list[WorkerPool], NoDecode] = []
    """The worker pools to autoscale: a JSON list of `name`, `gpus`, `device_memory` and `max_workers`."""
    worker_pool: str | None = None
    """The name of the worker pool that this worker belongs to."""
    spare_trainer: bool = True
    """An idle worker keeps a trainer process ready, which takes about 400 MiB and saves seconds."""
    inference_url: str | None = Field(None, repr=False)
    """Where `loraworks inference` listens. Without it, the API starts a process of its own for chat."""
    inference_idle_seconds: float = Field(300, gt=0)
    """A model that nobody has chatted with for this long is unloaded."""
    vllm_url: str | None = Field(None, repr=False)
    """A vLLM server, as `http://host:port`. The API hands it the chats that it can answer."""
    vllm_api_key: str | None = Field(None, repr=False, pattern=r"^[!-~]+$")
    """The `--api-key` of that server, if it has one."""
    vllm_adapters: Path | None = None
    """A folder for adapters, which vLLM sees at the same path. Default: `vllm-adapters` in the home."""
    remote_code_models: str | None = None
    """Models whose own code may run: hub ids or absolute folders, separated by commas."""
    harness_tasks: str | None = None
    """The absolute path of a folder of more lm-evaluation-harness task files."""
    graders: str | None = None
    """The absolute path of a folder of Python graders, which a spec may name."""
    judge_url: str | None = Field(None, repr=False)
    """A server with OpenAI's chat API for `score_model` graders, as `https://host/v1`."""
    judge_models: str | None = None
    """The models on that server that a grader may name, separated by commas."""
    judge_api_key: str | None = Field(None, repr=False, pattern=r"^[!-~]+$")
    """That server's API key, if it needs one."""
    webhook_urls: Annotated[list[str], NoDecode] = Field([], repr=False)
    """Addresses, separated by spaces, that the API posts each change of status to."""
    webhook_secret: str | None = Field(None, repr=False, min_length=16)
    """Signs webhooks: text of at least 16 characters, or `whsec_` and base64."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """The API's and the workers' own logs. `auto` is text on a terminal, and JSON elsewhere."""

    @field_validator("data_roots", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        folders = value.split(os.pathsep) if isinstance(value, str) else value
        if not any(folders):
            raise ValueError("it names no folder")
        return [Path(folder).expanduser().absolute() for folder in folders if folder]

    @field_validator("home", "vllm_adapters")
    @classmethod
    def _absolute(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().absolute()

    @field_validator("harness_tasks", "graders")
    @classmethod
    def _not_relative(cls, folder: str | None) -> str | None:
        if folder and not Path(folder).is_absolute():
            raise ValueError("it should be an absolute path, since trainers work in a folder of their own")
        return folder

    @field_validator("max_upload_bytes", "max_cache_bytes", "device_memory", mode="before")
    @classmethod
    def _size(cls, value: Any) -> Any:
        return parse_size(value) if isinstance(value, str) else value

    @field_validator("database_url")
    @classmethod
    def _database(cls, url: str | None) -> str | None:
        if url and url.startswith(("postgres://", "postgresql://", "postgresql+psycopg://")):
            _has_valid_port(url)
            return f"postgresql+psycopg://{url.partition('://')[2]}"
        if url and (not url.startswith("sqlite:///") or url.endswith((":memory:", "///"))):
            raise ValueError("it should be postgresql://user:password@host/name or sqlite:///path/to/file.db")
        return url

    @field_validator("broker_url")
    @classmethod
    def _broker(cls, url: str | None) -> str | None:
        if url and not (url.startswith(("redis://", "rediss://")) and _has_valid_port(url)):
            raise ValueError("it should be redis://:password@host:port/0, or unset")
        return url

    @field_validator("storage_url")
    @classmethod
    def _storage(cls, url: str | None) -> str | None:
        if url is None or "://" not in (folder := url.removeprefix("file://")):
            return url and str(Path(folder).expanduser().absolute())
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.netloc or "@" in parts.netloc:
            raise ValueError(
                "it should be a folder or s3://bucket/prefix, with credentials in AWS_* variables"
            )
        if {name for name, _ in parse_qsl(parts.query)} - _S3_OPTIONS:
            raise ValueError("its only options are endpoint_url and region")
        return url

    @field_validator("webhook_urls", mode="before")
    @classmethod
    def _addresses(cls, value: Any) -> Any:
        urls = value.split() if isinstance(value, str) else value
        if not all(url.startswith(("http://", "https://")) and _has_valid_port(url) for url in urls):
            raise ValueError("each address should start with http:// or https://")
        return urls

    @field_validator("inference_url", "vllm_url", "judge_url")
    @classmethod
    def _inference(cls, url: str | None) -> str | None:
        if url and not (url.startswith(("http://", "https://")) and _has_valid_port(url) and "@" not in url):
            raise ValueError("it should be http://host:port, or unset")
        return url

    @field_validator("worker_pools", mode="before")
    @classmethod
    def _json(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except json.JSONDecodeError as error:
            raise ValueError(f"it should be a JSON list ({error})") from None

    @model_validator(mode="after")
    def _named_pools(self) -> Self:
        names = [pool.name for pool in self.worker_pools]
        if len(set(names)) < len(names):
            raise ValueError("Each pool in LORAWORKS_WORKER_POOLS needs a name of its own")
        if self.worker_pool and self.worker_pool not in names:
            raise ValueError(
                f'LORAWORKS_WORKER_POOL is "{self.worker_pool}", which is not in LORAWORKS_WORKER_POOLS'
            )
        return self

    @model_validator(mode="after")
    def _judges(self) -> Self:
        if bool(self.judge_url) != bool(self.judge_models):
            raise ValueError("LORAWORKS_JUDGE_URL and LORAWORKS_JUDGE_MODELS go together. Set both")
        return self

    @model_validator(mode="after")
    def _signed(self) -> Self:
        if self.webhook_urls and not self.webhook_secret:
            raise ValueError("LORAWORKS_WEBHOOK_URLS needs LORAWORKS_WEBHOOK_SECRET, to sign with")
        try:
            self.webhook_key()
        except ValueError:
            raise ValueError(
                "LORAWORKS_WEBHOOK_SECRET starts with whsec_, so the rest should be base64"
            ) from None
        return self

    def webhook_key(self) -> bytes:
        secret = self.webhook_secret or ""
        return base64.b64decode(secret[6:], validate=True) if secret.startswith("whsec_") else secret.encode()

    def secrets(self) -> list[str]:
        """List the values that must never appear in a log."""
        urls = [self.database_url, self.broker_url, *self.webhook_urls]
        passwords = [urlsplit(url).password or "" for url in urls if url]
        others = [self.webhook_secret, os.environ.get("AWS_SECRET_ACCESS_KEY"), os.environ.get("HF_TOKEN")]
        others += [self.vllm_api_key, self.judge_api_key]
        return [s for s in (*self.webhook_urls, *passwords, *map(unquote, passwords), *others) if s]


def _has_valid_port(url: str) -> bool:
    try:
        return urlsplit(url).port != 0
    except ValueError:  # its message would quote part of a password that holds a slash
        raise ValueError("its port is no number. In a password, write / as %2F and # as %23") from None


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        # The values stay out of the message, since a URL may hold a password.
        faults = [
            "".join(f"LORAWORKS_{str(name).upper()}: " for name in e["loc"][:1])
            + "".join(f"entry {at + 1}: " if isinstance(at, int) else f"{at}: " for at in e["loc"][1:])
            + f"{e['msg'].removeprefix('Value error, ')}."
            for e in error.errors()
        ]
        raise InputError(" ".join(faults)) from None
