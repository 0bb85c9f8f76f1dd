"""Storing and deleting uploads, and reporting on a spec's data."""

import os
import secrets
import threading
import time
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.context import Context
from app.datasets.uploads import Received
from app.store.database import now
from app.store.folders import dataset_file, uploads_of
from app.store.tables import Dataset, Job, Project, ProjectDataset
from loraworks.errors import (
    BusyError,
    ConflictError,
    CrashError,
    NotFoundError,
    TooLargeError,
    error_from_code,
)
from loraworks.launch import Trainer
from loraworks.paths import confine
from loraworks.spec import Spec

_REPORT_SECONDS = 900
_reports_at_once = threading.BoundedSemaphore(4)


def find(session: Session, dataset_id: str) -> Dataset:
    if dataset := session.scalar(select(Dataset).where(Dataset.id == dataset_id)):
        return dataset
    raise NotFoundError(f'There is no dataset "{dataset_id[:100]}". GET /api/v1/datasets lists them.', "id")


def store(context: Context, file: Received) -> Dataset:
    with file.path.open("rb") as stream:
        os.fsync(stream.fileno())
    # Files come and go under the write lock, so a delete cannot take the file of an equal upload.
    with context.database.write() as session:
        dataset = Dataset(id=f"file-{secrets.token_hex(12)}", filename=file.filename, created_at=now())
        dataset.sha256, dataset.size_bytes = file.sha256, file.size_bytes
        session.add(dataset)
        session.flush()
        session.refresh(dataset)
        file.path.chmod(0o444)
        file.path.replace(dataset_file(context.settings.home, file.sha256))
        return dataset


def remove(context: Context, dataset_id: str) -> None:
    with context.database.write() as session:
        dataset = find(session, dataset_id)
        users = (
            select(Project.id)
            .join(ProjectDataset)
            .join(Project.job)
            .where(ProjectDataset.dataset_id == dataset_id)
        )
        if user := session.scalar(users.where(Job.state != "completed").limit(1)):
            raise ConflictError(
                f"The project {user} uses this dataset, and may still train on it. Delete that project first."
            )
        session.delete(dataset)
    with context.database.write() as session:
        if session.scalar(select(Dataset.id).where(Dataset.sha256 == dataset.sha256).limit(1)) is None:
            dataset_file(context.settings.home, dataset.sha256).unlink(missing_ok=True)


def report(context: Context, spec: Spec) -> dict[str, Any]:
    """In a process of its own, since a tokenizer brings torch with it and a template is a program."""
    settings = context.settings
    spec = confine(spec, settings.data_roots)
    with context.database.read() as session:
        request = {
            "kind": "data_report",
            "spec": spec.model_dump(mode="json"),
            "uploads": uploads_of(session, settings.home, spec),
        }
    if not _reports_at_once.acquire(blocking=False):
        raise BusyError("Too many data reports are being made. Try again when one has finished.")
    started = time.monotonic()
    try:
        with Trainer(request, settings.home) as trainer:
            event = trainer.next_event(_REPORT_SECONDS)
    finally:
        _reports_at_once.release()
    if event is None:
        raise TooLargeError(
            f"The data was not ready after {time.monotonic() - started:.0f} seconds. "
            "Use `loraworks data` on the server."
        )
    if event["event"] == "error":
        raise error_from_code(event["code"], event["message"], event["param"])
    if event["event"] != "result":
        raise CrashError("The process that reads the data died. The server's log may say why.")
    return event["result"]
