"""The request and response bodies of the routes for keys and their usage."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from loraworks.spec.fields import Count, FieldError, SettingsGroup, Size, Whole, not_bool


class KeyLimits(SettingsGroup):
    """What a key may use. Null means no limit."""

    max_priority: Annotated[int, Field(ge=0, le=1000), BeforeValidator(not_bool)] | None = None
    """The highest `priority` that the key may give a project."""
    max_running_jobs: Count | None = None
    """How many jobs may run at once. The others wait in the queue."""
    max_queued_jobs: Annotated[Whole, Field(le=10**9)] | None = None
    """How many jobs may wait in the queue at once."""
    max_stored_bytes: Size | None = None
    """Uploads and results together: bytes, or a size such as `20GiB`."""


class NewKey(KeyLimits):
    """A key's name, role and limits."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 _.@-]{0,99}$")]
    """Letters, digits, spaces and `_.@-`."""
    admin: bool = False
    """The key sees every key's projects, datasets and usage, and the workers, the metrics and the keys."""
    metrics_only: bool = False
    """The key can read `/metrics`, and nothing else."""

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        for name in filter(self.differs, ("admin", *KeyLimits.model_fields)) if self.metrics_only else ():
            raise FieldError(name, "does not apply to a key that can only read the metrics. Leave one out.")
        return self


class Key(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    admin: bool
    metrics_only: bool
    max_priority: int | None
    max_running_jobs: int | None
    max_queued_jobs: int | None
    max_stored_bytes: int | None
    created_at: datetime
    revoked_at: datetime | None


class CreatedKey(Key):
    key: str = Field(description="The secret. It is shown only here.")


class RevokedKey(Key):
    cancelled_jobs: int = Field(description="How many of its jobs were queued, and are now cancelled.")


class CurrentKey(BaseModel):
    """The key that a request was made with, and how much of its limits it is using."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    key: Key | None
    """Null while the service has no keys."""
    running_jobs: int
    queued_jobs: int
    stored_bytes: int


class KeyUsage(BaseModel):
    """What one key has used."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    key_id: str | None
    """Null for the jobs that were made before any key existed."""
    name: str | None
    device_seconds: float
    """The time for which its jobs held devices. A job on 4 GPUs counts 4 seconds a second."""
    tokens: int
    """The tokens of its training steps."""
    devices: dict[str, float]
    """The device-seconds on each model of device."""
