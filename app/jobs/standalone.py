"""Jobs that belong to no project, such as plans. Each has a row among the projects, but is not listed."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Select, delete, func, select
from sqlalchemy.orm import Session, contains_eager

from app.context import Context
from app.keys import limits
from app.projects.copies import copied_bytes, copy_datasets
from app.store import cleanup, disk, inputs, jobs, paging
from app.store.database import lock, now
from app.store.store import Store
from app.store.tables import JobRow, ProjectRow
from loraworks.errors import InputError, NotFoundError, StorageError
from loraworks.ipc.job_kinds import JobKind
from loraworks.spec import Spec

# Queues the row's job, given the copies of its datasets.
Start = Callable[[Session, ProjectRow, dict[str, str]], None]


@dataclass(frozen=True)
class StandaloneJobs:
    """The jobs of one kind."""

    kind: JobKind
    noun: str  # which their ids start with
    kept_days: int

    def create(self, context: Context, spec: Spec, start: Start, key: str | None = None) -> str:
        """Queue a job whose spec has been checked, and return its id.

        A request that is sent again with the same idempotency `key` gets the id of the job that it made.
        """
        seed = ascii([context.caller.id, key or secrets.token_hex()])
        job_id = f"{self.noun}-{hashlib.sha256(seed.encode()).hexdigest()[:24]}"
        cleanup.schedule_fallback(context.database, "project", job_id)
        copies = copy_datasets(context, job_id, spec, self.kind)
        size = copied_bytes(context, copies)
        try:
            with context.database.write() as session:
                lock(session, job_id)
                if session.scalar(select(ProjectRow.id).where(ProjectRow.id == job_id)):
                    return job_id
                inputs.uploads_of(session, spec, self.kind, context.caller.owner_filter)
                project = ProjectRow(id=job_id, owner=context.caller.id, created_at=now())
                project.spec = spec.to_stored()
                session.add(project)
                session.flush()
                start(session, project, copies)
                project.job.copied_bytes = size
                limits.check_queue(session, context.caller)
                limits.check_bytes(session, context.caller)
        except InputError:
            cleanup.clean_project(context.database, context.storage, job_id)
            raise
        context.broker.wake_workers()
        return job_id

    def _all(self) -> Select[ProjectRow]:
        return select(ProjectRow).join(ProjectRow.job).where(JobRow.kind == self.kind.name)

    def find(self, context: Context, session: Session, job_id: str) -> ProjectRow:
        which = ProjectRow.id == job_id, context.caller.can_see(ProjectRow)
        if project := session.scalar(self._all().where(*which)):
            return project
        kept = "a day" if self.kept_days == 1 else f"{self.kept_days} days"
        raise NotFoundError(
            f'There is no {self.noun} "{job_id[:100]}". {self.noun.title()}s are kept for {kept}.', "id"
        )

    def page(
        self, context: Context, session: Session, after: str | None, limit: int
    ) -> tuple[Sequence[ProjectRow], bool]:
        """Return a page of the caller's jobs, the newest first, and whether there are more."""
        query = self._all().options(contains_eager(ProjectRow.job))
        return paging.page(session, ProjectRow, query, context.caller.can_see(ProjectRow), after, limit)

    def remove(self, context: Context, job_id: str) -> None:
        """Delete a job. A worker that is running it finds that it has lost the job, and stops."""

        def delete_rows() -> None:
            with context.database.write() as session:
                job = self.find(context, session, job_id).job
                session.execute(select(ProjectRow.id).where(ProjectRow.id == job_id).with_for_update())
                jobs.requeue(session, jobs.AttemptId(job.id, job.attempt))  # so that its time is counted
                session.execute(delete(ProjectRow).where(ProjectRow.id == job_id))
                cleanup.schedule(session, "project", job_id)

        disk.using_reserve(context.database, delete_rows)
        with suppress(StorageError):  # the cleanup task will try again
            cleanup.clean_project(context.database, context.storage, job_id)

    def delete_old(self, store: Store) -> None:
        """Delete the jobs that ended too long ago, and those that have waited that long."""
        since = func.coalesce(JobRow.completed_at, ProjectRow.created_at)
        with store.database.write() as session:
            old = self._all().where(JobRow.state != "running", since < now() - self.kept_days * 86_400)
            old = old.with_for_update(of=ProjectRow, skip_locked=True)
            for project in session.scalars(old.limit(1000)).all():
                session.delete(project)
                cleanup.schedule(session, "project", project.id)
