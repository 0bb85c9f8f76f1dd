"""The trainer process: one request in on stdin, events out on stdout, a line of JSON each.

After the request, a line on stdin is `pause` or `cancel`. At its end of file the parent is dead,
and the process exits at once. The last event is `result`, `stopped` or `error`.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loraworks import outputs
from loraworks.engine.reporting import Progress, Stopped, Verdict
from loraworks.errors import LoraworksError, TrainingError, first_line
from loraworks.spec import Spec

_EVENT_INTERVAL = 0.2


class _Parent:
    def __init__(self) -> None:
        # Libraries print. Keep the real stdout for events, and send what they print to stderr.
        self._events = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._commands = os.fdopen(os.dup(0), "rb")
        self.request: dict[str, Any] = json.loads(self._commands.readline() or sys.exit(1))
        self._verdict: Verdict | None = None
        self._last, self._last_at = Progress(), 0.0
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._commands:
            self._verdict = "cancel" if line.strip() == b"cancel" else self._verdict or "pause"
        os._exit(1)

    def send(self, event: str, **fields: Any) -> None:
        self._events.write(outputs.to_json({"event": event, **fields}) + "\n")

    def report(self, progress: Progress) -> Verdict | None:
        moved = (progress.phase, progress.current_step) != (self._last.phase, self._last.current_step)
        if (
            moved
            or progress.eval_loss != self._last.eval_loss
            or time.monotonic() - self._last_at > _EVENT_INTERVAL
        ):
            self._last, self._last_at = progress, time.monotonic()
            self.send("progress", progress=vars(progress))
        return self._verdict


def _train(spec: Spec, parent: _Parent) -> dict[str, Any]:
    from loraworks.run import run_training

    options = {name: parent.request[name] for name in ("uploads", "memory_kills", "may_start_over")}
    run_training(spec, Path(parent.request["output"]), parent.report, resume=True, **options)
    return {}


def _data_report(spec: Spec, parent: _Parent) -> dict[str, Any]:
    from loraworks.data.prepare import prepare
    from loraworks.data.report import data_report
    from loraworks.models.vocabulary import load_vocabulary

    return data_report(prepare(spec, load_vocabulary(spec.base_model), parent.request["uploads"]))


_KINDS: dict[str, Callable[[Spec, _Parent], dict[str, Any]]] = {"train": _train, "data_report": _data_report}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = _Parent()
    try:
        parent.send(
            "result", result=_KINDS[parent.request["kind"]](Spec.parse(parent.request["spec"]), parent)
        )
    except Stopped as stop:
        parent.send("stopped", verdict=stop.verdict)
    except LoraworksError as error:
        larger = getattr(error, "wants_device_bytes", None)
        parent.send("error", code=error.code, message=error.message, param=error.param, wants=larger)
    except Exception as error:
        message = (
            f"The trainer failed with {type(error).__name__}: {first_line(error)}. The log has the traceback."
        )
        parent.send("error", code=TrainingError.code, message=message, param=None)
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)  # tearing torch down takes a second, and there is nothing left to write


if __name__ == "__main__":
    main()
