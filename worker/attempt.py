"""One attempt at a job: fetch its files, run its trainer, store its output and record its end."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any, TypeVar

from app.store import caches, inputs, jobs, layout, results
from app.store.devices import environment_for
from app.store.scratch import scratch_folder
from app.store.store import Store
from app.store.tables import JobRow
from app.store.workers import NO_DEVICE, Device
from loraworks.errors import (
    HubUnavailableError,
    LoraworksError,
    ModelError,
    StorageError,
    UnavailableError,
    first_line,
    writing_to,
)
from loraworks.formats import outputs
from loraworks.formats.report import RunReport
from loraworks.ipc.child import ChildProcess
from loraworks.ipc.job_kinds import TRAIN
from loraworks.ipc.messages import ErrorEvent, JobRequest, ResultEvent, StoppedEvent
from loraworks.spec import Spec
from loraworks.spec.paths import confine
from worker import drain
from worker.lease import FinalTransition, Lease
from worker.monitor import Outcome, TrainerMonitor
from worker.own_disk import has_own_disk, writing_locally
from worker.standby import StandbyTrainer
from worker.uploader import OutputUploader, restore
from worker.warm_trainers import WarmTrainers

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a job that has no result to lose waits for storage to take its log and last checkpoint.
_UPLOAD_SECONDS_AFTER_FAILURE = 30
_UPLOAD_SECONDS_AFTER_CANCEL = 1


class AttemptRunner:
    def __init__(
        self,
        store: Store,
        job: JobRow,
        devices: list[Device],
        draining: drain.Drain,
        standby: StandbyTrainer,
        warm: WarmTrainers,
    ) -> None:
        self._standby, self._warm = standby, warm
        self._store, self._job, self._devices, self._drain = store, job, devices, draining
        self._name = layout.attempt_folder(job.id, job.attempt)
        self._uploader: OutputUploader | None = None
        self._machine_ok = True
        self._monitor = TrainerMonitor(job, store.settings.hang_seconds, draining, self._stop_reason)
        self._lease = Lease(store, job, self._heartbeat_values)

    def run(self) -> bool:
        """Run the attempt, and record how it ended. Return False if it failed because of this machine."""
        log_fields, attempt = self._lease.log_fields, self._lease.attempt
        log.info("The attempt starts.", extra=log_fields)
        with ExitStack() as stack:
            try:
                outcome = self._work(stack)
                transition = self._final_transition(outcome, self._wait_for_upload(outcome))
                log.info("The attempt has ended: %s.", outcome.kind, extra=log_fields)
            except StorageError as error:
                log.warning("%s", error, exc_info=error, extra=log_fields)
                # Once it has trained, another attempt would only fill the same storage again.
                transition = (
                    self._machine_failure(error.message)
                    if not self._uploader or (error.machine_at_fault and has_own_disk(self._store))
                    else partial(jobs.fail, attempt=attempt, error=error)
                )
            except LoraworksError as error:
                log.warning("%s", error, exc_info=error, extra=log_fields)
                transition = partial(jobs.fail, attempt=attempt, error=error)
            except Exception as error:
                log.exception("The attempt failed in the worker.", extra=log_fields)
                transition = self._crash(
                    f"its worker failed with {type(error).__name__}: {first_line(error)}."
                )
            if self._uploader:
                self._uploader.close(0.5)
            self._lease.end(transition, lambda: self._drain.has_lasted(drain.RECORD))
        return self._machine_ok

    def _stop_reason(self) -> str | None:
        return self._lease.stop_reason or ("shutdown" if self._drain.has_begun() else None)

    def _heartbeat_values(self) -> dict[str, Any]:
        """Return what a heartbeat stores.

        The job points to this attempt's folder only once that is uploaded.
        """
        values: dict[str, Any] = {"progress": self._monitor.progress}
        if self._uploader and self._uploader.synced_at:
            values |= {"folder": self._name, "stored_bytes": self._uploader.stored_bytes}
        return values

    def _work(self, stack: ExitStack) -> Outcome:
        """Fetch the inputs and run the trainer. Its folders last until `stack` is closed."""
        scratch = stack.enter_context(scratch_folder(self._store.settings.home))
        settings, job, folder = self._store.settings, self._job, scratch / "output"
        # Links may have changed since the request was checked.
        unread = job.job_kind.unread_settings
        spec = confine(Spec.parse(job.spec), settings.data_roots, copied=job.copies, unread=unread)
        if (kind := self._devices[0].kind) != NO_DEVICE:  # the job must use the device that it was allocated
            spec = spec.model_copy(update={"device": kind})
        if (uploads := self._with_retries(partial(self._fetch, spec, scratch, folder))) is None:
            return Outcome("stopped")
        upload_ids = (file.id for file in inputs.files_of(spec, job.job_kind) if file.id)
        cache = stack.enter_context(caches.cache_folder(self._store, upload_ids))
        request = JobRequest(
            kind=job.kind,
            spec=spec,
            uploads=uploads,
            cache=str(cache),
            output=str(folder / job.job_kind.result_folder),
            trained=uploads[job.project_id][0] if job.job_kind.is_follow_up else "",
            memory_kills=job.memory_kills,
            run_id=f"{job.project_id}-{job.id}",
            # A job that is started again may have other data. One that is under way must not lose its steps.
            may_start_over=job.progress.get("begun_by") != job.id,
            options=job.options or {},
        )
        environment = environment_for(self._devices, settings.device_memory)
        with writing_locally(folder), (folder / outputs.LOG).open("a+b", buffering=0) as file:
            location = layout.project_path(job.project_id, self._name)
            self._uploader = OutputUploader(self._store.storage, folder, location, self._lease.log_fields)
            if waiting := self._warm.take(request.sweep, self._devices) or self._standby.take(environment):
                waiting.send(request.model_copy(update={"log": file.name}))
            with ExitStack() as ending:
                trainer = waiting or ChildProcess(request, settings.home, file, environment)
                outcome = self._monitor.run(ending.enter_context(trainer), file)
                if request.sweep and isinstance(outcome.event, ResultEvent | StoppedEvent):
                    ending.pop_all()
                    self._warm.keep(trainer, request.sweep, self._devices)
                return outcome

    def _fetch(self, spec: Spec, scratch: Path, folder: Path) -> dict[str, tuple[str, str]]:
        """Fetch the job's inputs and its earlier checkpoints. Return the request's `uploads`."""
        storage, job = self._store.storage, self._job
        self._store.check_storage()
        with self._store.database.read() as session:
            uploads = inputs.uploads_of(session, spec, job.job_kind)
            source = inputs.source_of(session, job, spec)
            judges = inputs.judge_projects(session, inputs.graders_of(spec, job.job_kind))
        found = inputs.fetch_uploads(storage, uploads, scratch)
        for project in filter(None, [source, *judges]):
            found[project.id] = str(results.fetch_export(storage, project, scratch)), project.id
        for given, location in job.copies.items():
            for name in (names := storage.sizes(location)):
                storage.get(f"{location}/{name}", scratch / location / name)
            top = next(iter(names), "").partition("/")[0]
            found[given] = str(scratch / location / top), top
        with writing_to(folder):
            folder.mkdir(exist_ok=True)
        if job.folder:
            restore(storage, layout.project_path(job.project_id, job.folder), folder)
        return found

    def _with_retries(self, work: Callable[[], T]) -> T | None:
        """Call `work` until the database and the storage answer. Return None if the job must stop first.

        It runs on another thread, because a download cannot be interrupted and a cancel must not wait for it.
        """
        result, abandoned = Future[T](), Event()
        deadline = time.monotonic() + self._store.settings.hang_seconds

        def run() -> None:
            while not (result.done() or abandoned.is_set()):
                try:
                    result.set_result(work())
                except Exception as error:
                    if isinstance(error, UnavailableError) and time.monotonic() < deadline:
                        log.warning("%s", error, exc_info=error, extra=self._lease.log_fields)
                        abandoned.wait(2)
                    else:
                        result.set_exception(error)

        Thread(target=run, daemon=True).start()
        while not result.done():
            if self._stop_reason():
                abandoned.set()
                return None
            time.sleep(0.01)
        return result.result()

    def _wait_for_upload(self, outcome: Outcome) -> bool:
        """Wait until the output is in storage, and return whether it is. A failed job waits only briefly."""
        if not (uploader := self._uploader):
            return False
        asked_at = uploader.flush()
        failed = outcome.kind in ("error", "crash")
        timeout = _UPLOAD_SECONDS_AFTER_FAILURE if failed else self._store.settings.hang_seconds
        while uploader.synced_at < asked_at:
            if uploader.error and not isinstance(uploader.error, UnavailableError):
                if not failed:
                    raise uploader.error  # it is full or read-only, which waiting will not mend
                return False
            limit = {"lost": 0, "cancel": _UPLOAD_SECONDS_AFTER_CANCEL}.get(
                self._lease.stop_reason or "", timeout
            )
            if time.monotonic() - asked_at >= limit or self._drain.has_lasted(drain.UPLOAD):
                return False
            time.sleep(0.01)
        return True

    def _final_transition(self, outcome: Outcome, stored: bool) -> FinalTransition:
        """Choose the job's transition out of `running`. `stored` says whether its output reached storage."""
        attempt = self._lease.attempt
        if isinstance(outcome.event, ResultEvent) and stored:
            result = outcome.event.result
            if self._job.kind == TRAIN.name:
                report, base_model = RunReport.model_validate(result), Spec.parse(self._job.spec).base_model
                result = results.TrainingSummary.from_report(report, base_model).model_dump()
            return partial(jobs.complete, attempt=attempt, result=result)
        if outcome.kind == "crash":
            return self._crash(outcome.cause, outcome.for_memory)
        if outcome.kind == "result" and not self._stop_reason():
            return self._crash("the storage did not take its results.")
        if not isinstance(outcome.event, ErrorEvent):
            return partial(jobs.requeue, attempt=attempt)
        error = outcome.event.to_error()
        if isinstance(error, HubUnavailableError):
            seconds = self._store.settings.lease_seconds
            return partial(jobs.postpone, attempt=attempt, error=error, seconds=seconds)
        needed, had = error.needed_device_bytes, min(device.memory_bytes for device in self._devices)
        # The machine is at fault if it cannot load a model that this job has loaded before, or if its GPU
        # would be large enough but for another process.
        lost_model = isinstance(error, ModelError) and self._job.progress.get("begun_by") == self._job.id
        crowded = needed and needed < 0.8 * had and self._devices[0].kind == "cuda"
        # A trainer writes only to its worker's disk, so another worker may have room.
        own_disk_failed = isinstance(error, StorageError) and has_own_disk(self._store)
        if error.machine_at_fault or lost_model or crowded or own_disk_failed:
            return self._machine_failure(error.message)
        if needed:
            return partial(
                jobs.requeue_for_larger_device,
                attempt=attempt,
                error=error,
                needed=needed,
                had=had,
                pools=self._store.settings.worker_pools,
            )
        return partial(jobs.fail, attempt=attempt, error=error)

    def _machine_failure(self, message: str) -> FinalTransition:
        """Count a crash that was the machine's fault. The job may do better elsewhere or later."""
        self._machine_ok = False
        return self._crash(f"its worker could not run it: {message}")

    def _crash(self, cause: str, for_memory: bool = False) -> FinalTransition:
        max_crashes = self._store.settings.max_crashes
        return partial(
            jobs.crash,
            attempt=self._lease.attempt,
            cause=cause,
            max_crashes=max_crashes,
            for_memory=for_memory,
        )
