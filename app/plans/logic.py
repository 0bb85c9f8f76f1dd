"""A plan needs torch, which the API has not. So it is a job of its own kind, that a worker does first."""

import secrets
from typing import Any

from sqlalchemy import select

from app.context import Context
from app.keys import limits
from app.projects import progress
from app.projects.copies import copy_datasets
from app.projects.logic import check
from app.store import chores, jobs
from app.store.database import now
from app.store.tables import Job, Project
from app.store.upkeep import Store
from loraworks.errors import InputError, NotFoundError, error_from_code
from loraworks.spec import Spec

_KEPT_SECONDS = 86_400


def create(context: Context, spec: Spec, device_memory: int | None) -> str:
    check(context, spec)
    plan_id = f"plan-{secrets.token_hex(12)}"
    copies = copy_datasets(context, plan_id, spec)
    try:
        with context.database.write() as session:
            project = Project(id=plan_id, owner=context.caller.id, created_at=now())
            project.spec = spec.model_dump(mode="json")
            session.add(project)
            session.flush()
            jobs.start_plan(session, project, copies, device_memory)
            limits.check_queue(session, context.caller)
    except InputError:
        chores.tidy_project(context.database, context.storage, plan_id)
        raise
    context.bell.ring()
    return plan_id


def shown(context: Context, plan_id: str) -> dict[str, Any]:
    with context.database.read() as session:
        query = select(Project).where(Project.id == plan_id, context.caller.sees(Project))
        if not (project := session.scalar(query)) or project.job.kind != "plan":
            raise NotFoundError(f'There is no plan "{plan_id[:100]}". Plans are kept for a day.', "id")
        job, (so_far,) = project.job, progress.of_jobs(session, [project.job])
    if job.state == "failed":
        raise error_from_code(str(job.error_code), str(job.error_message))
    return {"id": plan_id, "status": job.state, "queue_note": so_far["queue_note"]} | (job.result or {})


def forget_old_plans(store: Store) -> None:
    old = select(Project).join(Project.job).where(Job.kind == "plan", Job.state != "running")
    with store.database.write() as session:
        old = old.where(Project.created_at < now() - _KEPT_SECONDS).with_for_update(
            of=Project, skip_locked=True
        )
        for project in session.scalars(old.limit(1000)).all():
            session.delete(project)
            chores.add(session, "project", project.id)
