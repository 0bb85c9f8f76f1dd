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


def add(session: Session, kind: Literal["project", "dataset"], subject: str, delay: float = 0) -> None:
    session.add(Chore(kind=kind, subject=subject, due_at=now() + delay))


def in_case(database: Database, kind: Literal["project", "dataset"], subject: str) -> None:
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
        (tidy_project if chore.kind == "project" else tidy_dataset)(database, storage, chore.subject)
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


def tidy_dataset(database: Database, storage: Storage, sha256: str) -> None:
    with database.write(idle_seconds=300) as session:  # the lock must outlast a storage that is slow
        lock(session, sha256)  # against an equal upload that is being stored
        if session.scalar(select(Dataset.id).where(Dataset.sha256 == sha256).limit(1)) is None:
            storage.remove(places.of_dataset(sha256))
