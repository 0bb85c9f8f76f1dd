"""Running graders that may never return, so that the job outlives them.

Python cannot interrupt a regular expression or native code, so such graders run in a child process. A
library caller's function cannot be sent to another process, and gets a thread.
"""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pathlib import Path
from signal import SIGPROF
from typing import Any, TypeVar

from loraworks.errors import SpecError, writing_to
from loraworks.grading.messages import CPU_SECONDS, GraderReady
from loraworks.grading.samples import Grade, Poll
from loraworks.grading.scorers import Scorer, guarded
from loraworks.ipc.child import ChildProcess
from loraworks.ipc.messages import ErrorEvent, ExitEvent, Message
from loraworks.system.process_tree import how_it_ended

T = TypeVar("T")

_POLL_SECONDS = 0.1


def _wait_for(receive: Callable[[float], T | None], seconds: float, poll: Poll) -> T | None:
    """Call `receive` with short timeouts until it returns something, for at most `seconds`."""
    deadline = time.monotonic() + seconds
    while (received := receive(min(seconds, _POLL_SECONDS))) is None and time.monotonic() < deadline:
        poll()
    return received


def results_within(futures: list[Future[T]], seconds: float, poll: Poll) -> list[T | Grade]:
    """Return each future's result, or a failed grade if it has none in time."""
    try:
        _wait_for(lambda timeout: None if wait(futures, timeout).not_done else True, seconds, poll)
        return [future.result() if future.done() else Grade.late(seconds) for future in futures]
    finally:
        for future in futures:
            future.cancel()


def on_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Call a function on a thread that may be left behind. An executor's would keep Python from exiting."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def grade_on_thread(scorer: Scorer, arguments: list[Any], seconds: float, poll: Poll) -> Grade:
    return results_within([on_thread(guarded, scorer, *arguments)], seconds, poll)[0]


class GraderProcess:
    """A child process that grades. After it has hung, died or been closed, a request starts another."""

    def __init__(self, setup: Message, title: str, param: str, home: Path, start_seconds: float) -> None:
        self._setup, self._title, self._param = setup, title, param
        self._home, self._start_seconds = home, start_seconds
        self._process: ChildProcess | None = None
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)

    def start(self, poll: Poll) -> ChildProcess:
        """Load what the process grades with, or raise a `SpecError` that says why that failed."""
        if self._process:
            return self._process
        with writing_to(self._home):
            self._home.mkdir(parents=True, exist_ok=True)
            process = ChildProcess(self._setup, self._home, module="loraworks.process.grader")
        self._process = self._stack.enter_context(process)
        if isinstance(reply := self._reply(process, self._start_seconds, poll), GraderReady):
            return process
        self.close()
        if isinstance(reply, ErrorEvent):
            (error := reply.to_error()).param = self._param
            raise error
        cause = _failure(reply, self._start_seconds).error
        raise SpecError(f'The grader "{self._title}" cannot be loaded: it {cause}.', self._param)

    def ask(self, request: Message, expected: type[T], seconds: float, poll: Poll) -> T | Grade:
        """Return the process's reply, or a failed grade."""
        (process := self.start(poll)).send(request)
        if isinstance(reply := self._reply(process, seconds, poll), expected):
            return reply
        self.close()
        return _failure(reply, seconds)

    def _reply(self, process: ChildProcess, seconds: float, poll: Poll) -> Message | None:
        try:
            return _wait_for(process.next_event, seconds, poll)
        except BaseException:  # its late reply must not be taken for the next request's
            self.close()
            raise

    def close(self) -> None:
        self._process = None
        self._stack.close()


def _failure(reply: Message | None, seconds: float) -> Grade:
    if isinstance(reply, ErrorEvent):
        return Grade.failed(f"failed: {reply.message.rstrip('.')}")
    if not isinstance(reply, ExitEvent):
        return Grade.late(seconds)
    if reply.status == -SIGPROF:
        return Grade.failed(f"used more than {CPU_SECONDS} seconds of CPU time", timed_out=True)
    return Grade.failed(f"crashed: its process {how_it_ended(reply.status)}")
