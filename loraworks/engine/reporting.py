"""How a run tells its caller where it is, and how the caller stops it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

Verdict = Literal["pause", "cancel"]


@dataclass(frozen=True)
class Progress:
    phase: str = "starting"
    progress: float = 0.0
    current_epoch: int = 0
    current_step: int = 0
    total_steps: int | None = None
    current_loss: float | None = None
    eval_loss: float | None = None
    tokens_per_second: float | None = None
    eta_seconds: float | None = None
    memory_bytes: int | None = None


# Called at each change and after each pass through the model. None means go on.
Reporter = Callable[[Progress], Verdict | None]


class Stopped(BaseException):
    """The reporter asked for a stop. Not an `Exception`, so that no error handler takes it."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Reporting:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.now = Progress()

    def update(self, obey: tuple[Verdict, ...] = ("pause", "cancel"), **changes: Any) -> None:
        self.now = replace(self.now, **changes)
        if (verdict := self._reporter(self.now)) and verdict in obey:
            raise Stopped(verdict)
