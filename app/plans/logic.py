"""Creating and describing plans. A plan needs torch, which the API lacks, so it is a job."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from app.context import Context
from app.jobs.standalone import StandaloneJobs
from app.projects import progress
from app.projects.checks import check
from app.store import jobs
from app.store.tables import ProjectRow
from loraworks.errors import error_from_code
from loraworks.ipc.job_kinds import PLAN
from loraworks.spec import Spec

PLANS = StandaloneJobs(PLAN, "plan", kept_days=1)


def create(context: Context, spec: Spec, device_memory: int | None) -> str:
    check(context, spec)
    return PLANS.create(context, spec, partial(jobs.start_plan, device_memory=device_memory))


def describe(context: Context, plan_id: str) -> dict[str, Any]:
    with context.database.read() as session:
        (plan,) = _described(session, [PLANS.find(context, session, plan_id)])
    if plan["status"] == "failed":
        raise error_from_code(plan["error_code"], plan["error_message"])
    return plan


def list_page(context: Context, after: str | None, limit: int) -> tuple[list[dict[str, Any]], bool]:
    with context.database.read() as session:
        found, more = PLANS.page(context, session, after, limit)
        return _described(session, found), more


def _described(session: Session, plans: Sequence[ProjectRow]) -> list[dict[str, Any]]:
    shown = "status", "queue_position", "queue_note", "expected_start_at", "error_code", "error_message"
    return [
        {"id": plan.id, "base_model": plan.spec["base_model"], "created_at": plan.created_at}
        | {name: job_progress[name] for name in shown}
        | (plan.job.result or {})
        for plan, job_progress in zip(plans, progress.of_jobs(session, [p.job for p in plans]), strict=True)
    ]
