"""A child's end of the line to the process that started it. Imports no torch.

One request comes in and events go out, a line of JSON each. After the request, a line is `pause`
or `cancel`, and SIGTERM means `pause` too. At the end of file the parent is dead or done, and the
process exits at once. If the request is `standby`, the real one comes later.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import IO, Any, NoReturn, Self

from loraworks import outputs
from loraworks.engine.reporting import Progress, Verdict
from loraworks.errors import LoraworksError, TrainingError, first_line

_EVENT_INTERVAL = 0.2


class Parent:
    def __init__(self, commands: IO[bytes], events: IO[bytes], status_when_left: int = 1) -> None:
        self._commands, self._events, self._status_when_left = commands, events, status_when_left
        self._verdict: Verdict | None = None
        self._last, self._last_at = Progress(), 0.0
        self._sending = threading.Lock()
        self.later_requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # systemd signals a worker's whole group, and a drained job must reach its checkpoint.
        signal.signal(signal.SIGTERM, lambda number, frame: self._order("pause"))
        try:
            self.request: dict[str, Any] = json.loads(commands.readline())
        except (ConnectionError, ValueError):
            self._leave()
        threading.Thread(target=self._listen, daemon=True).start()

    @classmethod
    def on_standard_streams(cls) -> Self:
        # Libraries print. Keep the real stdout for events, and send what they print to stderr.
        commands, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        with Path(os.devnull).open("rb") as nothing:  # so that no child keeps the line open
            os.dup2(nothing.fileno(), 0)
        return cls(commands, events)

    def _order(self, verdict: Verdict) -> None:
        if self._verdict != "cancel":
            self._verdict = verdict

    def _listen(self) -> None:
        try:
            for line in self._commands:
                if line.startswith(b"{"):
                    self.later_requests.put(json.loads(line))
                else:
                    self._order("cancel" if line.strip() == b"cancel" else "pause")
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        os._exit(self._status_when_left)

    def send(self, event: str, **fields: Any) -> None:
        with self._sending:
            try:
                self._events.write(outputs.to_json({"event": event, **fields}).encode() + b"\n")
                self._events.flush()
            except ConnectionError:
                self._leave()

    def send_error(self, error: Exception) -> None:
        of_machine = isinstance(error, OSError) or type(error).__name__ == "AcceleratorError"
        if not isinstance(error, LoraworksError):
            traceback.print_exception(error)
            error = TrainingError(
                f"The trainer failed with {type(error).__name__}: {first_line(error)}. "
                "The log has the traceback."
            )
        sys.stderr.flush()
        larger = getattr(error, "wants_device_bytes", None)
        told = {"code": error.code, "message": error.message, "param": error.param}
        self.send(
            "error", **told, wants=larger, of_machine=of_machine or vars(error).get("of_machine", False)
        )

    def report(self, progress: Progress) -> Verdict | None:
        if progress is self._last:  # asked only for orders: an event would make hung ranks look alive
            return self._verdict
        moved = (progress.phase, progress.current_step) != (self._last.phase, self._last.current_step)
        if (
            moved
            or progress.eval_loss != self._last.eval_loss
            or time.monotonic() - self._last_at > _EVENT_INTERVAL
        ):
            self._last, self._last_at = progress, time.monotonic()
            self.send("progress", progress=vars(progress))
        return self._verdict

    def verdict(self, progress: Progress) -> Verdict | None:
        """A reporter that takes orders and sends nothing."""
        return self._verdict
