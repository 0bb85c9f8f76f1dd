"""What the sweep routes answer with."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from loraworks.formats.sweep import Trial


class SweepSummary(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    name: str | None
    base_model: str
    measure: Literal["loss", "reward"]
    """What its trials are compared by. With `reward`, their `eval_loss` and `curve` are minus the reward."""
    status: Literal["running", "completed", "failed", "cancelled"]
    """A sweep fails only if none of its trials completes."""
    note: str | None
    """Why it is waiting or ended with too few trials, or that its range may be too narrow."""
    max_trials: int
    best: Trial | None
    """The completed trial with the lowest held-out loss so far."""
    owner_name: str | None
    """The key that made it. Only an admin is told."""
    created_at: datetime
    completed_at: datetime | None


class Sweep(SweepSummary):
    spec: dict[str, Any]
    space: dict[str, Any]
    prune: bool
    max_parallel: int
    trials: list[Trial]
