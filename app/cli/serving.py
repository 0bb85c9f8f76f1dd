"""`loraworks serve`: the API in this process, and a worker beside it. And `loraworks inference`."""

import gc
import logging
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvicorn
from fastapi import FastAPI

from app.api import create_app
from app.guards import is_loopback
from app.inference.service import create_inference_app
from app.keys import logic as keys
from app.operations.webhooks import Webhooks, delete_old_events
from app.plans.logic import PLANS
from app.predictions.base_models import PREDICTIONS
from app.settings import load_settings
from app.store import caches, cleanup, disk, usage
from app.store.background import run_periodically
from app.store.database import Database
from app.store.store import Store
from app.store.sweeper import LeaseSweeper
from app.sweeps.advance import SweepAdvancer
from loraworks.errors import InputError
from loraworks.system.logs import log_to_stderr

log = logging.getLogger(__name__)

_WAIT_FOR_DATABASE_SECONDS = 60
_SERVER: dict[str, Any] = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 5}
# -P keeps the working folder off the path, where the user may have a worker.py of their own.
WORKER_COMMAND = [sys.executable, "-P", "-m", "worker"]


def migrated(patient: bool = False) -> Database:
    settings = load_settings()
    if patient:
        log_to_stderr(settings.log_format, settings.secrets())
    database = Database(settings)
    database.migrate(_WAIT_FOR_DATABASE_SECONDS if patient else 0)
    return database


def _start_background_tasks(store: Store) -> None:
    run_periodically(store.mark_storage, 10)
    run_periodically(lambda: disk.refill_reserve(store.database), 10)
    caches.start_maintenance(store)
    LeaseSweeper(store).start()
    SweepAdvancer(store).start()
    run_periodically(lambda: cleanup.run_next(store.database, store.storage), 1)
    run_periodically(lambda: usage.record_missed(store.database), 2)
    run_periodically(lambda: delete_old_events(store), 600)
    run_periodically(lambda: PLANS.delete_old(store), 600)
    run_periodically(lambda: PREDICTIONS.delete_old(store), 600)
    if store.settings.webhook_urls:
        run_periodically(Webhooks(store).send_due, 0.5)


def _open(host: str, port: int) -> tuple[Store, socket.socket, str]:
    migrated(patient=True).engine.dispose()
    store = Store.open(load_settings())
    if not is_loopback(host) and not keys.any_exists(store.database):
        raise InputError(
            f"With no API key, the service listens on loopback only, not on {host}. Make one first: "
            "loraworks keys create NAME --admin."
        )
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
    return store, listener, url


def serve_inference(host: str, port: int) -> None:
    store, listener, url = _open(host, port)
    caches.start_maintenance(store)
    log.info("The inference service is at %s (set LORAWORKS_INFERENCE_URL to that on the API).", url)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(create_inference_app(store), **_SERVER)).run([listener])


def serve(host: str, port: int, with_worker: bool) -> None:
    store, listener, url = _open(host, port)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker = _EmbeddedWorker() if with_worker else None
        _start_background_tasks(store)
        if vllm := app.state.vllm:
            run_periodically(vllm.remove_deleted_projects, 5)
        log.info(
            "loraworks is at %s (open it in a browser). Its files are in %s",
            url,
            store.storage.display_path(""),
        )
        yield
        if worker:
            worker.stop()

    app = create_app(store)
    app.router.lifespan_context = lifespan
    gc.freeze()  # a full collection of everything imported would stall a poll
    with suppress(KeyboardInterrupt):
        server = uvicorn.Server(uvicorn.Config(app, **_SERVER))
        app.state.streams.closing = lambda: server.should_exit
        server.run([listener])


class _EmbeddedWorker:
    """A worker process that is restarted if it dies. It stops when its stdin closes, as when the API dies."""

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
                    log.warning(
                        "The worker ended with status %s; starting another.", self._process.returncode
                    )
                    self._process.communicate()
                    self._process = self._start()

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            self._process.communicate()
