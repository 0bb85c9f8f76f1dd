"""A checkpoint's `state.json`."""

from dataclasses import dataclass
from typing import Any

from loraworks.formats.plan import AutoSetting, Plan
from loraworks.formats.provenance import Origin
from loraworks.formats.stored import Document, Metrics

FORMAT = 1
INTERVALS = "intervals"  # the key, among the held-out metrics, of their confidence intervals by name


@dataclass
class TrainingState:
    """What a run has done so far, over all its attempts."""

    step: int = 0
    tokens: int = 0
    step_seconds: float = 0.0
    skipped_steps: int = 0
    peak_memory_bytes: int = 0
    loss: float | None = None
    # The held-out `loss` and other metrics: before training, at the last evaluation, and at the best one.
    before: Metrics | None = None
    latest: Metrics | None = None
    best: Metrics | None = None
    best_step: int | None = None
    evaluated_step: int = 0
    # For early stopping: the evaluations in a row that have not beaten `last_improvement` by `min_delta`.
    stale_evaluations: int = 0
    last_improvement: float | None = None
    rewards_have_differed: bool = False  # within any one group of sampled answers
    # The metrics of `step`, while they wait for its evaluation. A resumed run evaluates, and then logs both.
    unrecorded: Metrics | None = None


class RunIdentity(Document):
    """What a resumed run compares itself with, to be sure that a checkpoint is its own."""

    spec: dict[str, Any]  # as it was requested
    data: str  # the data's fingerprint
    origin: Origin | None = None  # the first release did not record it
    auto_settings: list[AutoSetting] | None = None  # nor these, which a resumed run keeps
    run_id: str  # what trackers know the run by
    conditions: list[Any]  # the stored plan is reused for as long as these are the same


class CheckpointState(RunIdentity):
    """All of a checkpoint but its tensors. The file also has `format_version`, and `files` with checksums."""

    totals: TrainingState
    plan: Plan
    recoveries: int  # from running out of memory
    scaler: dict[str, int | float]  # the state of fp16's gradient scaler, which is empty for other dtypes
