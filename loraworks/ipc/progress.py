"""How a run tells its caller where it is, and how the caller stops it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

StopRequest = Literal["pause", "cancel"]


@dataclass(frozen=True)
class Progress:
    phase: str = "starting"
    progress: float = 0.0
    current_epoch: int = 0
    current_step: int = 0
    total_steps: int | None = None
    current_loss: float | None = None
    eval_loss: float | None = None
    tokens: int = 0  # in all the steps so far, over all attempts
    tokens_per_second: float | None = None
    eta_seconds: float | None = None
    memory_bytes: int | None = None
    current_reward: float | None = None  # only in GRPO, where `eval_loss` is minus the held-out reward
    eval_step: int | None = None  # whose weights `eval_loss` was measured on; 0 is before training
    # A sweep's trial reports these once it has prepared its data.
    data_fingerprint: str | None = None
    schedule: dict[str, float] | None = None  # what `auto` made of the learning rates and the warm-up


# It is called at each change and before each micro-batch, and returns None to let the run go on.
ProgressCallback = Callable[[Progress], StopRequest | None]


def ignore_progress(progress: Progress) -> None:
    """Do nothing, for a caller who neither watches nor stops the run."""


class Stopped(BaseException):
    """The progress callback asked for a stop. It is not an `Exception`, so that no error handler takes it."""

    def __init__(self, request: StopRequest) -> None:
        self.request = request


class ProgressReporter:
    """Keeps a run's progress, and passes each change to the callback."""

    def __init__(self, on_progress: ProgressCallback = ignore_progress) -> None:
        self._on_progress = on_progress
        self.now = Progress()

    def update(self, *, stop_on: tuple[StopRequest, ...] = ("pause", "cancel"), **changes: Any) -> None:
        """Report the changed fields, and raise `Stopped` if the callback answers with one of `stop_on`.

        With no changes, this only checks for a stop. Slow work is given it as `check_stop`, and calls it
        wherever it is safe to stop.
        """
        self.now = replace(self.now, **changes)
        if (request := self._on_progress(self.now)) and request in stop_on:
            raise Stopped(request)
