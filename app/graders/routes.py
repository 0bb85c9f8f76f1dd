"""The route that tries a grader."""

from fastapi import APIRouter, Request

from app.admission import GRADERS, AdmittedRoute, admitted
from app.context import Service
from app.graders import logic
from loraworks.spec.grader_runs import GraderResult, GraderRun

router = APIRouter(prefix="/graders", tags=["graders"], route_class=AdmittedRoute)


@router.post("/run")
@admitted(GRADERS)
async def run_grader(body: GraderRun, request: Request, context: Service) -> GraderResult:
    """Grade one answer as a job would. Nothing is stored."""
    return await logic.run_grader(context, request, body)
