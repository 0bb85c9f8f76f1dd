"""The worker's loop: sweep expired leases, claim the oldest job, run it."""

import logging
import threading
import time

from app.settings import Settings
from app.store import jobs
from app.store.database import Database
from loraworks.errors import StorageError
from worker.watching import run_attempt

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def work(settings: Settings, stopping: threading.Event) -> None:
    database = Database(settings)
    threading.Thread(target=_sweep, args=(settings, database), daemon=True).start()
    while not stopping.is_set():
        try:
            if not claim_and_run(settings, database, stopping):
                time.sleep(_POLL_SECONDS)
        except StorageError as error:
            log.error("%s", error)
            time.sleep(1)


def claim_and_run(settings: Settings, database: Database, stopping: threading.Event) -> bool:
    """False if no job was waiting."""
    with database.read() as session:  # an idle worker takes no write lock
        if not jobs.any_queued(session):
            return False
    with database.write() as session:
        job = jobs.claim(session, settings.lease_seconds)
    if job:
        run_attempt(settings, database, job, stopping)
    return job is not None


def _sweep(settings: Settings, database: Database) -> None:
    while True:
        try:
            with database.write() as session:
                jobs.sweep(session, settings.max_crashes)
        except StorageError as error:
            log.error("%s", error)
        time.sleep(settings.lease_seconds / 4)
