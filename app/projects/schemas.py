"""What the project routes answer with."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, create_model

from app.store.jobs import State
from loraworks.formats.report import Verdict
from loraworks.spec import Spec


class Progress(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    status: State
    phase: str | None = None
    """While running: starting, preparing, loading, checking, planning, training, evaluating, sampling,
    exporting, pausing or cancelling."""
    progress: float = 0
    """From 0 to 1."""
    current_epoch: int = 0
    current_step: int = 0
    total_steps: int | None = None
    current_loss: float | None = None
    current_reward: float | None = None
    """In a GRPO run, the mean reward of the latest step's answers."""
    eval_loss: float | None = None
    """The latest held-out loss; once completed, that of the exported adapter. In a GRPO run, it is minus the
    held-out reward."""
    eval_step: int | None = None
    """The step at which `eval_loss` was measured. At 0, it is the loss of the base model."""
    tokens_per_second: float | None = None
    eta_seconds: float | None = None
    memory_bytes: int | None = None
    queue_position: int | None = None
    """While queued; 1 is next."""
    queue_note: str | None = None
    """While queued, why the job cannot start, if it is waiting for more than its turn."""
    expected_start_at: datetime | None = None
    """While queued, when the job is expected to start, if the lengths of the jobs ahead are known."""
    attempt: int
    error_code: str | None = None
    error_message: str | None = None


class SweepTrial(BaseModel):
    sweep_id: str
    number: int
    was_pruned: bool


class _ProjectFields(Progress):
    id: str
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None
    running_seconds: float = 0
    """For how long workers have run it since its step 0. Time in the queue or paused does not count."""
    owner_id: str | None = None
    """The id of the key that made it. It is null if the service had no keys then."""
    owner_name: str | None = None
    """That key's name, which only an admin key is told."""
    settings_before_edit: dict[str, JsonValue] = {}
    """The settings that have been changed since it last ran, with the values that its metrics come from."""
    sweep_trial: SweepTrial | None = None
    """If the project is a trial of a sweep, which one it is."""
    log_file: str | None
    """In the service's storage. `/logs` serves it."""
    output_path: str | None
    """In the service's storage. `/artifacts` serves what it holds."""
    verdicts: list[Verdict] = []
    """Once completed, what is wrong with the run. A verdict's `settings` are a body for `/clone`."""


_spec_fields: dict[str, Any] = {name: (field.annotation, field) for name, field in Spec.model_fields.items()}
Project: Any = create_model(
    "Project", __base__=_ProjectFields, __doc__="A spec and its progress.", **_spec_fields
)


class Attempt(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    attempt: int
    """It counts from 1 again when a failed or cancelled project is started."""
    worker_id: str
    devices: list[str]
    started_at: datetime
    ended_at: datetime | None
    outcome: Literal["completed", "failed", "cancelled", "paused", "crashed", "requeued"] | None
    """`requeued`: its worker shut down or was out of date, its device was too small, or the hub was busy."""
    message: str | None
    last_step: int | None


class Series(BaseModel):
    """Three lists of one length. Steps whose value is missing or not finite are left out."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    steps: list[int]
    values: list[float]
    means: list[float]
    """The mean of all the steps in the bucket that each point was picked from."""


class Curves(BaseModel):
    last_step: int
    series: dict[str, Series]


class Artifact(BaseModel):
    path: str
    size_bytes: int


class StepMetrics(BaseModel):
    """A line of `metrics.jsonl`. Evaluated steps also have `eval_loss` and `eval_perplexity`."""

    model_config = ConfigDict(extra="allow")

    step: int
    epoch: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None
    tokens: int
    seconds: float
    memory_bytes: int
