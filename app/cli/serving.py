"""`loraworks serve`: the API in this process, and a worker beside it."""

import gc
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import uvicorn
from fastapi import FastAPI

from app.api import create_app
from app.guards import is_loopback
from app.settings import Settings, load_settings
from app.store.database import Database
from loraworks.errors import InputError

# -P keeps the working folder off the path, where the user may have a worker.py of their own.
WORKER_COMMAND = [sys.executable, "-P", "-m", "worker"]


def migrated() -> tuple[Settings, Database]:
    settings = load_settings()
    database = Database(settings)
    database.migrate()
    return settings, database


def serve(host: str, port: int, with_worker: bool) -> None:
    if not is_loopback(host):
        raise InputError(
            f"The API has no keys yet, so it listens on loopback only, not on {host}. "
            "To reach it from another "
            f"machine, forward the port: ssh -L {port}:127.0.0.1:{port} SERVER."
        )
    settings, database = migrated()
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an ACK
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker = _EmbeddedWorker() if with_worker else None
        print(
            f"loraworks is at {url} (reference: {url}/docs). Its files are in {settings.home}.",
            file=sys.stderr,
            flush=True,
        )
        yield
        if worker:
            worker.stop()

    app = create_app(settings, database)
    app.router.lifespan_context = lifespan
    gc.freeze()  # a full collection of everything imported would stall a poll
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


class _EmbeddedWorker:
    """Started again if it dies. Closing its stdin stops it, so it also stops if this process is killed."""

    def __init__(self) -> None:
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._process = self._start()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen([*WORKER_COMMAND, "--embedded"], stdin=subprocess.PIPE)

    def _keep_alive(self) -> None:
        while not self._stopping.wait(1):
            with self._lock:
                if self._process.poll() is not None and not self._stopping.is_set():
                    print(
                        f"The worker ended with status {self._process.returncode}; starting another.",
                        file=sys.stderr,
                    )
                    self._process.communicate()
                    self._process = self._start()

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            self._process.communicate()
