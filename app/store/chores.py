"""Clearing storage of what nothing refers to: old attempts, deleted projects and deleted uploads.

Only places that a chore names are looked at. So a service that is started on an empty or an older
database deletes nothing that it does not know.
"""

from typing import Literal

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from app.store import places
from app.store.database import Database, lock, now
from app.store.storage import Storage
from app.store.tables import Chore, Dataset, Job

_RETRY_SECONDS = 30

Kind = Literal["project", "job", "dataset"]


def add(session: Session, kind: Kind, subject: str, delay: float = 0) -> None:
    session.add(Chore(kind=kind, subject=subject, due_at=now() + delay))


def after(session: Session, job: Job) -> None:
    """When it has stopped or been deleted."""
    add(session, "project", job.project_id)
    if job.name and job.copies:
        add(session, "job", job.name)


def in_case(database: Database, kind: Kind, subject: str) -> None:
    """Before storing files whose row may never be written."""
    with database.write() as session:
        add(session, kind, subject, delay=86_400)


def do_next(database: Database, storage: Storage) -> bool:
    """False if none is due."""
    due = select(Chore.number).where(Chore.due_at <= now()).order_by(Chore.due_at).limit(1)
    with database.read() as session:
        if session.scalar(due) is None:
            return False
    with database.write() as session:
        one = Chore.number == due.with_for_update(skip_locked=True).scalar_subquery()
        chore = session.scalar(
            update(Chore).where(one).values(due_at=now() + _RETRY_SECONDS).returning(Chore)
        )
    if chore:
        tidy = {"project": tidy_project, "job": _tidy_job, "dataset": tidy_dataset}[chore.kind]
        tidy(database, storage, chore.subject)
        with database.write() as session:
            session.execute(delete(Chore).where(Chore.number == chore.number))
    return chore is not None


def tidy_project(database: Database, storage: Storage, project_id: str) -> None:
    # Listed before the jobs are read, so that a folder's attempt is known by then.
    folders = storage.folders(places.of_project(project_id))
    with database.read() as session:
        jobs = session.scalars(select(Job).where(Job.project_id == project_id)).all()
    if not jobs:
        storage.remove(places.of_project(project_id))
        return
    needed = {job.folder for job in jobs}
    needed |= {places.attempt_folder(job.id, job.attempt) for job in jobs if job.state == "running"}
    if all(job.state != "completed" for job in jobs):
        needed.add(places.COPIES)
    for folder in folders - needed:
        storage.remove(places.of_project(project_id, folder))
    for job in jobs:
        if job.kind == "merge" and job.folder and job.state in ("failed", "cancelled"):
            storage.remove(places.of_project(project_id, job.folder, places.MERGED))


def _tidy_job(database: Database, storage: Storage, name: str) -> None:
    with database.read() as session:
        if session.scalar(select(Job.state).where(Job.name == name)) in ("queued", "running"):
            return
    storage.remove(places.of_project(name))
    with database.write() as session:
        session.execute(update(Job).where(Job.name == name).values(copied_bytes=0))


def tidy_dataset(database: Database, storage: Storage, sha256: str) -> None:
    with database.write(idle_seconds=300) as session:  # the lock must outlast a storage that is slow
        lock(session, sha256)  # against an equal upload that is being stored
        if session.scalar(select(Dataset.id).where(Dataset.sha256 == sha256).limit(1)) is None:
            storage.remove(places.of_dataset(sha256))
