"""Starting a child process and talking to it. Imports no torch."""

import os
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from loraworks.ipc.messages import ExitEvent, Message, Standby
from loraworks.system.process_tree import kill_tree
from loraworks.system.torchrun import TORCHRUN_MARK

# The operator's settings that the library reads for itself.
_PASSED_ON = (
    *("LORAWORKS_REMOTE_CODE_MODELS", "LORAWORKS_HARNESS_TASKS", "LORAWORKS_GRADERS"),
    *("LORAWORKS_JUDGE_URL", "LORAWORKS_JUDGE_MODELS", "LORAWORKS_JUDGE_API_KEY"),
)


class ChildProcess:
    """A trainer, chat, checker or doctor process. It is started afresh, so CUDA is never forked."""

    def __init__(
        self,
        request: Message,
        home: Path,
        log: IO[bytes] | None = None,
        environment: dict[str, str] | None = None,
        module: str = "loraworks.process.trainer",
    ) -> None:
        # The addresses and passwords of the service's own servers are none of a trainer's business.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("LORAWORKS_", "AWS_", "PG"))}
        inherited |= {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        inherited.pop(TORCHRUN_MARK, None)
        own = {"LORAWORKS_HOME": str(home), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        # A model's name that is no folder must stay a hub id, so the working folder is an empty one.
        nowhere = home / "empty"
        nowhere.mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if isinstance(request, Standby) else log,
            cwd=nowhere,
            env=inherited | own | (environment or {}),
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        self.send(request)

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # the last line of a killed process may be cut
                    self._events.put(Message.from_line(line))
        self._events.put(ExitEvent(status=self._process.wait()))

    def send(self, message: Message) -> None:
        assert self._process.stdin
        with suppress(OSError):  # it has died, which its `ExitEvent` will say
            self._process.stdin.write(message.to_line())
            self._process.stdin.flush()

    def next_event(self, timeout: float) -> Message | None:
        try:
            return self._events.get(timeout=max(0, timeout))
        except queue.Empty:
            return None

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """End the process and all its descendants."""
        kill_tree(self._process)

    def close(self) -> None:
        self.kill()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
