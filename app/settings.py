"""The service's settings, from `LORAWORKS_*` environment variables. None is required."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from loraworks.errors import InputError
from loraworks.paths import default_home
from loraworks.sizes import GIB, parse_size


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="LORAWORKS_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    home: Path = Field(default_factory=default_home)
    """Holds the database, uploads, results and the token cache. Default: `~/.loraworks`."""
    database_url: str | None = None
    """A `sqlite:///` URL. Default: `loraworks.db` in the home."""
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
    broker_url: None = None
    """Not supported yet, and refused: workers poll the database."""
    storage_url: None = None
    """Not supported yet, and refused: files are kept in the home."""

    @field_validator("data_roots", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        folders = value.split(os.pathsep) if isinstance(value, str) else value
        if not any(folders):
            raise ValueError("it names no folder")
        return [Path(folder).expanduser().absolute() for folder in folders if folder]

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("max_upload_bytes", mode="before")
    @classmethod
    def _size(cls, value: Any) -> Any:
        return parse_size(value) if isinstance(value, str) else value

    @field_validator("database_url")
    @classmethod
    def _sqlite_only(cls, url: str | None) -> str | None:
        if url and (not url.startswith("sqlite:///") or url.endswith((":memory:", "///"))):
            raise ValueError("only a SQLite file is supported yet, as sqlite:///path/to/file.db")
        return url

    @field_validator("broker_url", "storage_url", mode="before")
    @classmethod
    def _unsupported(cls, value: Any) -> None:
        if value:
            raise ValueError("it is not supported yet, so unset it")


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        # The values stay out of the message, since a URL may hold a password.
        faults = [
            f"LORAWORKS_{str(e['loc'][0]).upper()}: {e['msg'].removeprefix('Value error, ')}."
            for e in error.errors()
        ]
        raise InputError(" ".join(faults)) from None
