"""What the job routes take and answer with."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from loraworks.ipc.job_kinds import JOB_KINDS
from loraworks.spec import Evaluation
from loraworks.spec.export import DEFAULT_QUANTIZATION, ExportFormat, GgufQuantization
from loraworks.spec.fields import SettingsGroup
from loraworks.spec.merge import MergeDtype

_FollowUpKind: Any = Literal[tuple(kind.name for kind in JOB_KINDS.values() if kind.is_follow_up)]


class EvaluationRequest(SettingsGroup):
    evaluations: Annotated[list[Evaluation], Field(min_length=1, max_length=32)] | None = None
    """In place of the project's own."""


class MergeRequest(SettingsGroup):
    dtype: MergeDtype = "auto"
    """The type that the weights are stored in. `auto` is the base model's."""


class ExportRequest(SettingsGroup):
    format: ExportFormat = "gguf"
    """`gguf` is for llama.cpp and Ollama."""
    quantization: GgufQuantization = DEFAULT_QUANTIZATION
    """The type that the weights are stored in. One with a `k` needs `llama-quantize` on the workers."""


class JobStatus(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    phase: str | None
    progress: float = 0
    """The share of its rows that a prediction has done."""
    current_step: int = 0
    total_steps: int | None = None
    eta_seconds: float | None = None
    queue_position: int | None
    queue_note: str | None
    expected_start_at: datetime | None
    attempt: int
    error_code: str | None
    error_message: str | None
    result: dict[str, Any] | None
    """Once completed, what the command of the same name prints with `--json`."""
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None


class Job(JobStatus):
    id: str
    """Its files are the project's artifacts under this name."""
    project_id: str
    kind: _FollowUpKind
