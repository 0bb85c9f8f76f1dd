"""Starting a job's ranks on this machine, and standing for them as one process. Imports no torch.

    this process ──> agent (torchrun) ──> a rank for each device
         └────────── a Unix socket to each ──────────┘

A rank stays until its socket is closed, even after its last event. So a socket that closes from
the other end means a dead rank, and the agent, which is its parent, can say how it died.
"""

import json
import logging
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from loraworks.engine.reporting import Progress, Reporter, Stopped
from loraworks.errors import CrashError, LoraworksError, SpecError, error_from_code
from loraworks.memory.host import free_memory
from loraworks.process_tree import how_it_ended, kill_tree
from loraworks.sizes import MIB, format_size
from loraworks.spec import Spec

_LOOK_SECONDS = 0.1
_LEAVING_SECONDS = 5  # a rank that has not gone by then is stuck, and is killed
_LEAST_RANK_BYTES = 256 * MIB  # Python with torch and transformers, before any weights

Event = dict[str, Any]


class RankDied(CrashError):
    exit_status = 1  # negative for a signal


def on_ranks(spec: Spec, request: dict[str, Any], reporter: Reporter) -> dict[str, Any]:
    """Returns the first rank's result, or raises what a single process would have raised."""
    if (needed := spec.num_devices * _LEAST_RANK_BYTES) > (free := free_memory()):
        raise SpecError(
            f"num_devices is {spec.num_devices}, and so many processes need {format_size(needed)} of this "
            f"machine's memory just to start. It has {format_size(free)} free. Lower num_devices.",
            "num_devices",
        )
    with ExitStack() as stack:
        ranks = _Launch(request | {"spec": spec.model_dump(mode="json")}, spec.num_devices, stack)
        last = ranks.watch(reporter)
        ending = ranks.dismiss() if last["event"] in ("error", "closed") else last
    if last["event"] == "result":
        return last["result"]
    if last["event"] == "stopped":
        raise Stopped(last["verdict"])
    # When a rank dies, the others may fail before its socket is seen to close.
    if last["event"] == "error" and not ending.get("status") and last["code"] != CrashError.code:
        raise _error(last)
    raise _death(ending)


def _error(event: Event) -> LoraworksError:
    error = error_from_code(event["code"], event["message"], event["param"])
    vars(error).update(wants_device_bytes=event["wants"], of_machine=event["of_machine"])
    return error


def _death(ending: Event) -> RankDied:
    status = ending.get("status") or 1
    cause = f"{ending['who']} {how_it_ended(status)}" if ending.get("status") else "The ranks lost contact"
    death = RankDied(f"{cause}, so all ranks were ended. Resume the run to go on from its last checkpoint.")
    death.exit_status = status
    return death


class _Launch:
    def __init__(self, request: dict[str, Any], count: int, stack: ExitStack) -> None:
        self._request, self._count, self._stack = json.dumps(request), count, stack
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lines: list[socket.socket] = []

        self._folder = Path(tempfile.mkdtemp(prefix="loraworks-"))  # which only this user can enter
        stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        address = str(self._folder / "ranks")
        self._door = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._door.bind(address)
        self._door.listen(count)
        self._door.setblocking(False)

        command = [sys.executable, "-P", "-m", "loraworks.ranks.agent", address]
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        with theirs:
            self._agent = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
        stack.callback(kill_tree, self._agent)
        threading.Thread(target=self._read_agent, args=[ours.makefile("rb")], daemon=True).start()
        _send(ours, self._request)

    def watch(self, reporter: Reporter) -> Event:
        """Pass news up and orders down, and return the first event that ends the job."""
        progress, told = Progress(), None
        while True:
            self._admit()
            match event := self._next(_LOOK_SECONDS):
                case {"event": "progress"}:
                    progress = Progress(**event["progress"])
                case {"event": "log"}:
                    logging.getLogger(event["name"]).log(event["level"], "%s", event["message"])
                case {"event": _}:
                    return event
            if (verdict := reporter(progress)) and verdict != told and len(self._lines) == self._count:
                told = verdict
                for line in self._lines:
                    _send(line, verdict)

    def dismiss(self) -> Event:
        """Send the ranks away, and wait to hear from the agent whether one had died."""
        self._door.close()
        for line in self._lines:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _LEAVING_SECONDS
        while (event := self._next(deadline - time.monotonic())) and event["event"] != "ended":
            pass
        return event

    def _admit(self) -> None:
        with suppress(BlockingIOError):
            while len(self._lines) < self._count:
                line = self._stack.enter_context(self._door.accept()[0])
                line.setblocking(True)
                self._lines.append(line)
                threading.Thread(target=self._read_rank, args=[line.makefile("rb")], daemon=True).start()
                _send(line, self._request)
                if len(self._lines) == self._count:  # now, since after a kill nobody would
                    shutil.rmtree(self._folder)

    def _next(self, timeout: float) -> Event:
        try:
            return self._events.get(timeout=max(0, timeout))
        except queue.Empty:
            return {}

    def _read(self, stream: IO[bytes]) -> None:
        # The last line of a killed process may be cut.
        with suppress(OSError, ValueError), stream:
            for line in stream:
                self._events.put(json.loads(line))

    def _read_rank(self, stream: IO[bytes]) -> None:
        self._read(stream)
        self._events.put({"event": "closed"})

    def _read_agent(self, stream: IO[bytes]) -> None:
        self._read(stream)
        self._events.put({"event": "ended", "who": "torchrun", "status": self._agent.wait()})


def _send(line: socket.socket, text: str) -> None:
    with suppress(OSError):  # the rank has died, which its reader will say
        line.sendall(text.encode() + b"\n")
