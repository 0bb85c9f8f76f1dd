"""Storing and deleting uploads, and reporting on a spec's data."""

import os
import secrets
from contextlib import suppress
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from app import checkers
from app.context import Context
from app.datasets.uploads import ReceivedFile
from app.datasets.uses import DatasetUse, uses_of
from app.keys import limits
from app.store import caches, cleanup, disk, inputs, layout
from app.store.database import lock, now
from app.store.idempotency import find_by_idempotency_key
from app.store.scratch import scratch_folder
from app.store.tables import DatasetRow
from loraworks.errors import (
    ConflictError,
    CrashError,
    InputError,
    NotFoundError,
    StorageError,
    TooLargeError,
)
from loraworks.ipc.child import ChildProcess
from loraworks.ipc.job_kinds import DATA_REPORT, TRAIN
from loraworks.ipc.messages import ErrorEvent, JobRequest, ResultEvent
from loraworks.spec import Spec

_REPORT_SECONDS = 900


def find(context: Context, session: Session, dataset_id: str, *, locked: bool = False) -> DatasetRow:
    query = select(DatasetRow).where(DatasetRow.id == dataset_id, context.caller.can_see(DatasetRow))
    if dataset := session.scalar(query.with_for_update() if locked else query):
        return dataset
    raise NotFoundError(f'There is no dataset "{dataset_id[:100]}". GET /api/v1/datasets lists them.', "id")


def check_room(context: Context, size: int) -> None:
    with context.database.read() as session:
        limits.check_bytes(session, context.caller, size)


def store(context: Context, file: ReceivedFile, idempotency_key: str | None) -> DatasetRow:
    with file.path.open("rb") as stream:
        os.fsync(stream.fileno())
    file.path.chmod(0o444)
    cleanup.schedule_fallback(context.database, "dataset", file.sha256)
    while True:
        context.storage.put(file.path, layout.dataset_path(file.sha256))
        try:
            if dataset := _record(context, file, idempotency_key):
                return dataset
        except InputError:
            cleanup.clean_dataset(context.database, context.storage, file.sha256)
            raise


def _record(context: Context, file: ReceivedFile, idempotency_key: str | None) -> DatasetRow | None:
    """Add the upload's row. Return None if its file is gone, because an identical upload was just deleted."""
    with context.database.write() as session:
        if dataset := find_by_idempotency_key(session, DatasetRow, context.caller.id, idempotency_key):
            if dataset.sha256 != file.sha256:
                raise ConflictError(
                    f"This Idempotency-Key made {dataset.id}, from another file. Use a new one.",
                    "Idempotency-Key",
                )
            return dataset
        limits.check_bytes(session, context.caller, file.size_bytes)
        lock(session, file.sha256)
        if context.storage.size(layout.dataset_path(file.sha256)) is None:
            return None
        dataset = DatasetRow(id=f"file-{secrets.token_hex(12)}", filename=file.filename, created_at=now())
        dataset.sha256, dataset.size_bytes = file.sha256, file.size_bytes
        dataset.owner, dataset.idempotency_key = context.caller.id, idempotency_key
        session.add(dataset)
        session.flush()
        session.refresh(dataset)
        return dataset


def remove(context: Context, dataset_id: str) -> None:
    """Delete an upload, and what this machine has cached of it. Other machines notice within seconds."""
    sha256 = disk.using_reserve(context.database, lambda: _delete_row(context, dataset_id))
    with suppress(StorageError):  # the background tasks will try again
        caches.remove_deleted_uploads(context)
        cleanup.clean_dataset(context.database, context.storage, sha256)


def _delete_row(context: Context, dataset_id: str) -> str:
    with context.database.write() as session:
        dataset = find(context, session, dataset_id, locked=True)
        if (use := next(uses_of(session, context.caller, dataset_id, limit=1), None)) and use.blocks_deletion:
            raise ConflictError(_in_use(use))
        session.delete(dataset)
        cleanup.schedule(session, "dataset", dataset.sha256)
    return dataset.sha256


def _in_use(use: DatasetUse) -> str:
    if use.kind == TRAIN.name:
        return (
            f"The project {use.project_id} uses this dataset, and may still train on it. "
            "Delete that project first."
        )
    name = f"{use.job_id} of {use.project_id}" if use.job_id else use.project_id
    return f"The job {name} reads this dataset. Wait for it to end, or cancel it."


def report(context: Context, spec: Spec) -> dict[str, Any]:
    """Make a data report in a child process, since a tokenizer imports torch and a template is a program."""
    spec = context.confined(spec)
    with context.database.read() as session:
        uploads = inputs.uploads_of(session, spec, DATA_REPORT, context.caller.owner_filter)
    with (
        scratch_folder(context.settings.home) as scratch,
        caches.cache_folder(context, (upload.id for upload in uploads)) as cache,
    ):
        request = JobRequest(
            kind=DATA_REPORT.name,
            spec=spec.model_copy(update={"num_devices": 1, "parallelism": "auto"}),
            uploads=inputs.fetch_uploads(context.storage, uploads, scratch),
            cache=str(cache),
        )
        with ChildProcess(request, context.settings.home) as process:
            event = checkers.next_event(context, process, _REPORT_SECONDS)
    if event is None:
        raise TooLargeError(
            f"The data was not ready after {_REPORT_SECONDS} seconds. Use `loraworks data` on the server."
        )
    if isinstance(event, ErrorEvent):
        raise event.to_error()
    if not isinstance(event, ResultEvent):
        raise CrashError("The process that reads the data died. The server's log may say why.")
    return event.result
