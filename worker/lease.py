"""An attempt's line to the database: news out, orders in, and the lease kept."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy.orm import Session

from app.store import chores, jobs
from app.store.tables import Job
from app.store.upkeep import Store
from loraworks.errors import StorageError

log = logging.getLogger(__name__)

Ending = Callable[[Session], None]


class Lease:
    """Works on a thread of its own, so that neither a download nor a slow database delays the other."""

    def __init__(self, store: Store, job: Job, news: Callable[[], dict[str, Any]]) -> None:
        self._database, self._seconds = store.database, store.settings.lease_seconds
        self._project_id, self._news = job.project_id, news
        self.attempt = jobs.Attempt(job.id, job.attempt)
        self.about = {"project": job.project_id, "attempt": job.attempt, "worker": job.worker_id}
        self.order: str | None = None  # pause, cancel or lost
        self._ending: Ending | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def end(self, ending: Ending, give_up: Callable[[], bool]) -> None:
        """Keeps trying while the database is away, so that the job's true end is not lost."""
        self._ending = ending
        self._wake.set()
        while self._thread.is_alive() and not give_up():
            self._thread.join(0.1)

    def _keep(self) -> None:
        look = min(0.25 if self._database.is_sqlite else 1, self._seconds / 6)
        told, told_at, away = None, 0.0, False
        while True:
            self._wake.clear()
            ending, news = self._ending, self._news()
            try:
                if ending or news != told or time.monotonic() - told_at >= self._seconds / 6:
                    with self._database.write() as session:
                        self.order = jobs.beat(session, self.attempt, self._seconds, **news)
                        if ending and self.order == "lost":
                            chores.add(session, "project", self._project_id)  # it may have stored files since
                        elif ending:
                            ending(session)
                    if ending:
                        return
                    told, told_at = news, time.monotonic()
                else:
                    with self._database.read() as session:
                        self.order = jobs.instruction(session, self.attempt)
                away = False
            except StorageError as error:
                if not away:
                    log.warning("%s", error, exc_info=error, extra=self.about)
                away = True
            except Exception:
                self.order = "lost"  # with no lease kept, the trainer must not go on
                log.exception("The lease cannot be kept.", extra=self.about)
                return
            self._wake.wait(look)
