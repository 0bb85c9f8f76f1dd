"""Monitoring a trainer process: reading its progress, passing on requests to stop, and detecting a hang."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import IO, Any, Literal

from app.store.sweeper import last_lines
from app.store.tables import JobRow
from loraworks.formats import outputs
from loraworks.formats.sweep import extended
from loraworks.ipc.child import ChildProcess
from loraworks.ipc.messages import (
    ErrorEvent,
    ExitEvent,
    Message,
    ProgressEvent,
    ResultEvent,
    Stop,
    StoppedEvent,
)
from loraworks.ipc.progress import Progress
from loraworks.system.host import kernel_kills
from loraworks.system.process_tree import how_it_ended
from worker import drain

_POLL_SECONDS = 0.1
_GRACE_SECONDS = {"lost": 0, "cancel": 2.5}  # with the poll and the last upload, a cancel takes up to 5 s
# In these phases no step has been taken since the last checkpoint, so a kill loses nothing.
_NOTHING_TO_SAVE = ("starting", "preparing", "loading", "checking", "planning")
_KNOWN_ONCE_PREPARED = ("total_steps", "data_fingerprint", "schedule")


@dataclass(frozen=True)
class Outcome:
    """How a trainer process ended."""

    kind: Literal["result", "stopped", "error", "crash"]
    event: Message | None = None  # the trainer's last
    cause: str = ""  # of a crash
    for_memory: bool = False


class TrainerMonitor:
    def __init__(
        self, job: JobRow, hang_seconds: float, draining: drain.Drain, stop_reason: Callable[[], str | None]
    ) -> None:
        self._job = job
        self._hang_seconds = hang_seconds
        self._drain = draining
        self._stop_reason = stop_reason
        self._sweep = (job.options or {}).get("sweep")
        self.progress: dict[str, Any] = job.progress

    def run(self, trainer: ChildProcess, log: IO[bytes]) -> Outcome:
        _note(log, f"Attempt {self._job.attempt} starts on {self._job.worker_id}, as process {trainer.pid}.")
        last_event_at, kill_at, kills_before = time.monotonic(), math.inf, kernel_kills()
        last: Message | None = None
        sent_reason, hung = None, False
        while not isinstance(event := trainer.next_event(_POLL_SECONDS), ExitEvent):
            now = time.monotonic()
            if isinstance(event, ProgressEvent):
                last_event_at, self.progress = now, self._merged(event.progress)
            elif event:
                last = event
                if self._sweep and isinstance(last, ResultEvent | StoppedEvent):
                    break  # its trainer stays, for the next trial
            if (stop_reason := self._stop_reason()) and stop_reason != sent_reason:
                sent_reason = stop_reason
                kill_at = min(kill_at, now + _GRACE_SECONDS.get(stop_reason, math.inf))
                trainer.send(Stop(request="cancel" if stop_reason == "cancel" else "pause"))
            if now - last_event_at > self._hang_seconds and not (last or hung):
                hung = True
                trainer.kill()
            nothing_to_save = sent_reason and self.progress["phase"] in _NOTHING_TO_SAVE
            if now >= kill_at or nothing_to_save or self._drain.has_lasted(drain.TRAINER):
                trainer.kill()

        if isinstance(last, ResultEvent | ErrorEvent):
            return Outcome("result" if isinstance(last, ResultEvent) else "error", last)
        if sent_reason or self._stop_reason() or isinstance(last, StoppedEvent):
            _note(log, f"Stopped on request ({sent_reason or self._stop_reason() or 'signal'}).")
            return Outcome("stopped", last)
        assert isinstance(event, ExitEvent)
        return self._crash(event.status, hung, kills_before, log)

    def _merged(self, now: Progress) -> dict[str, Any]:
        """Return the progress to store.

        Until a trainer has read its checkpoint, the earlier figures stand.
        """
        progress = asdict(now)
        if now.phase in _NOTHING_TO_SAVE:
            known = {name: progress[name] or self.progress.get(name) for name in _KNOWN_ONCE_PREPARED}
            return self.progress | known | {"phase": now.phase}
        if self._sweep:  # which prunes by this curve
            curve = self.progress.get("held_out_curve", [])
            progress["held_out_curve"] = extended(curve, now.eval_step, now.total_steps, now.eval_loss)
        return progress | {"begun_by": self._job.id}

    def _crash(self, status: int, hung: bool, kills_before: int | None, log: IO[bytes]) -> Outcome:
        # Only the kernel's counter tells its out-of-memory kill from another. Under a limit, code that
        # cannot allocate aborts instead.
        by_kernel = status == -signal.SIGKILL and (kills_before is None or kernel_kills() != kills_before)
        under_limit = status in (-signal.SIGABRT, -signal.SIGSEGV) and (self._job.spec or {}).get(
            "memory_limit"
        )
        for_memory = not hung and bool(by_kernel or under_limit)
        if hung:
            cause = (
                f"the trainer reported nothing for {self._hang_seconds:g} seconds (LORAWORKS_HANG_SECONDS)."
            )
        else:
            cause = f"the trainer {how_it_ended(status)}{', probably for memory' if for_memory else ''}."
        size = os.fstat(log.fileno()).st_size
        tail = last_lines(os.pread(log.fileno(), 2**16, max(0, size - 2**16)))
        _note(log, f"Attempt {self._job.attempt} crashed: {cause}")
        return Outcome("crash", cause=f"{cause} Its log ends:\n{tail}", for_memory=for_memory)


def _note(log: IO[bytes], message: str) -> None:
    record = logging.LogRecord(__name__, logging.INFO, "", 0, message, (), None)
    log.write(outputs.LogFormatter().format(record).encode() + b"\n")
