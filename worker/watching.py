"""One attempt at a job: start its trainer, pass news and orders to and fro, and record its end."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from sqlalchemy.orm import Session

from app.settings import Settings
from app.store import jobs
from app.store.database import Database
from app.store.folders import project_folder, uploads_of
from app.store.tables import Job
from loraworks import outputs
from loraworks.errors import LoraworksError, StorageError, error_from_code, writing_to
from loraworks.launch import Trainer
from loraworks.memory.host import kernel_kills
from loraworks.paths import confine
from loraworks.spec import Spec
from worker.attempt_folder import carry_over, last_log_lines

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_CANCEL_GRACE_SECONDS = 3
_SHUTDOWN_GRACE_SECONDS = 20
# In these phases no step has been taken since the last checkpoint, so a kill loses nothing.
_NOTHING_TO_SAVE = ("starting", "preparing", "loading", "checking", "planning")

Ending = Callable[[Session], None]


def run_attempt(settings: Settings, database: Database, job: Job, stopping: threading.Event) -> None:
    log.info("Project %s: attempt %d starts.", job.project_id, job.attempt)
    watch = _Watch(settings, database, job, stopping)
    try:
        ending = watch.run()
    except LoraworksError as error:
        ending = watch.failure(error)
    watch.record(ending)
    log.info("Project %s: attempt %d has ended.", job.project_id, job.attempt)


class _Watch:
    def __init__(self, settings: Settings, database: Database, job: Job, stopping: threading.Event) -> None:
        self._settings, self._database, self._job, self._stopping = settings, database, job, stopping
        self._attempt = jobs.Attempt(job.id, job.attempt)
        self._folder = project_folder(settings.home, job.project_id) / f"{job.id}-{job.attempt}"
        self._progress: dict[str, Any] = job.progress
        self._stored: dict[str, Any] | None = None
        self._beaten_at = self._looked_at = 0.0
        self._order: str | None = None
        self._kill_at = float("inf")

    def run(self) -> Ending:
        settings = self._settings
        # Links may have changed since the request was checked.
        spec = confine(Spec.parse(self._job.spec), settings.data_roots)
        with self._database.read() as session:
            uploads = uploads_of(session, settings.home, spec)
        request: dict[str, Any] = {"kind": "train", "spec": spec.model_dump(mode="json"), "uploads": uploads}
        request |= {"output": str(self._folder), "memory_kills": self._job.memory_kills}
        # A job that is started again may have other data. One that is under way must not lose its steps.
        request["may_start_over"] = self._job.attempt == 1
        with writing_to(self._folder):
            if not self._take_folder():
                return lambda session: None
            with (
                (self._folder / outputs.LOG).open("ab", buffering=0) as file,
                Trainer(request, settings.home, file) as trainer,
            ):
                _note(file, f"Attempt {self._job.attempt} starts, as process {trainer.pid}.")
                return self._watch(trainer, file)

    def _take_folder(self) -> bool:
        earlier = self._folder.with_name(self._job.folder) if self._job.folder else None
        carry_over(earlier, self._folder)
        with self._database.write() as session:
            held = jobs.beat(session, self._attempt, self._settings.lease_seconds, folder=self._folder.name)
        spent: Path | None = earlier if held else self._folder
        if spent:
            outputs.remove(spent)
        return held

    def _watch(self, trainer: Trainer, file: IO[bytes]) -> Ending:
        heard_at, kills_before = time.monotonic(), kernel_kills()
        last: dict[str, Any] = {}
        while (event := trainer.next_event(_LOOK_SECONDS) or {}).get("event") != "exit":
            now = time.monotonic()
            if event.get("event") == "progress":
                heard_at, self._progress = now, self._merged(event["progress"])
            elif event:
                last = event
            if now - self._looked_at >= _LOOK_SECONDS:
                self._looked_at = now
                self._pass_on(self._exchange(now), trainer, now)
            if now - heard_at > self._settings.hang_seconds and not last:
                last = {"event": "hung"}
                trainer.kill()
            if now >= self._kill_at or (self._order and self._progress["phase"] in _NOTHING_TO_SAVE):
                trainer.kill()

        if last.get("event") == "result":
            return lambda session: jobs.complete(session, self._attempt)
        if last.get("event") == "error":
            return self.failure(error_from_code(last["code"], last["message"], last["param"]))
        if self._order:
            _note(file, f"Stopped on request ({self._order}).")
            return lambda session: jobs.hand_back(session, self._attempt)
        return self._crash(event["status"], bool(last), kills_before, file)

    def _merged(self, progress: dict[str, Any]) -> dict[str, Any]:
        """Until a resumed trainer has read its checkpoint, the figures of the attempt before stand."""
        if progress["phase"] in _NOTHING_TO_SAVE:
            return self._progress | {
                "phase": progress["phase"],
                "total_steps": progress["total_steps"] or self._progress.get("total_steps"),
            }
        return progress

    def _exchange(self, now: float) -> str | None:
        """Store progress, keep the lease, and return what the trainer is to do."""
        lease = self._settings.lease_seconds
        try:
            if self._progress != self._stored or now - self._beaten_at >= lease / 6:
                with self._database.write() as session:
                    jobs.beat(session, self._attempt, lease, progress=self._progress)
                self._stored, self._beaten_at = self._progress, now
            with self._database.read() as session:
                order = jobs.instruction(session, self._attempt)
        except StorageError as error:
            log.error("%s", error)
            order = None
        return order or ("shutdown" if self._stopping.is_set() else None)

    def _pass_on(self, order: str | None, trainer: Trainer, now: float) -> None:
        if order:
            grace = {"lost": 0, "cancel": _CANCEL_GRACE_SECONDS}.get(order, float("inf"))
            grace = min(grace, _SHUTDOWN_GRACE_SECONDS) if self._stopping.is_set() else grace
            self._kill_at = min(self._kill_at, now + grace)
        if order and order != self._order:
            self._order = order
            trainer.send("cancel" if order == "cancel" else "pause")

    def _crash(self, status: int, hung: bool, kills_before: int | None, file: IO[bytes]) -> Ending:
        # The kernel's kill looks like anyone's, but for its count. Under a cap, native code that
        # cannot allocate aborts instead.
        by_kernel = status == -signal.SIGKILL and (kills_before is None or kernel_kills() != kills_before)
        under_cap = status in (-signal.SIGABRT, -signal.SIGSEGV) and (self._job.spec or {}).get(
            "memory_limit"
        )
        for_memory = not hung and bool(by_kernel or under_cap)
        if hung:
            cause = (
                f"the trainer reported nothing for {self._settings.hang_seconds:g} "
                "seconds (LORAWORKS_HANG_SECONDS)."
            )
        else:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            cause = f"the trainer {how}{', probably for memory' if for_memory else ''}."
        told = f"{cause} Its log ends:\n{last_log_lines(self._folder)}"
        _note(file, f"Attempt {self._job.attempt} crashed: {cause}")
        return lambda session: jobs.crash(
            session, self._attempt, told, self._settings.max_crashes, for_memory=for_memory
        )

    def failure(self, error: LoraworksError) -> Ending:
        return lambda session: jobs.fail(session, self._attempt, error)

    def record(self, ending: Ending) -> None:
        """Keeps trying while the database's disk is full, so that the job's true end is not lost."""
        while True:
            try:
                with self._database.write() as session:
                    jobs.beat(session, self._attempt, self._settings.lease_seconds, progress=self._progress)
                    ending(session)
                return
            except StorageError as error:
                log.error("%s", error)
                if self._stopping.wait(1):
                    return


def _note(file: IO[bytes], message: str) -> None:
    record = log.makeRecord(log.name, logging.INFO, "", 0, message, (), None)
    file.write(logging.Formatter(outputs.LOG_FORMAT).format(record).encode() + b"\n")
