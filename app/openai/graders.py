"""/v1/fine_tuning/alpha/graders, which validates a grader or tries it on a sample."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from app.admission import GRADERS, AdmittedRoute, admitted
from app.context import Service
from app.graders import logic
from app.graders.checks import check_graders
from app.openai_base import Body
from loraworks.spec import Spec
from loraworks.spec.grader_runs import GraderResult, GraderRun
from loraworks.spec.graders import Grader, judges_in

router = APIRouter(
    prefix="/fine_tuning/alpha/graders", tags=["OpenAI fine-tuning"], route_class=AdmittedRoute
)


class GraderToValidate(Body):
    grader: Grader


class ValidGrader(BaseModel):
    grader: dict[str, Any]


class GraderErrors(BaseModel):
    """A fault in the formula or in a variable is refused, so the flags for those are always false."""

    formula_parse_error: bool = False
    invalid_variable_error: bool = False
    sample_parse_error: bool = False
    truncated_observation_error: bool = False
    unresponsive_reward_error: bool = False
    model_grader_parse_error: bool = False
    model_grader_refusal_error: bool = False
    model_grader_server_error: bool = False
    model_grader_server_error_details: str | None = None
    python_grader_runtime_error: bool = False
    python_grader_runtime_error_details: str | None = None
    python_grader_server_error: bool = False
    python_grader_server_error_type: str | None = None
    other_error: bool = False


class GraderMetadata(BaseModel):
    name: str
    type: str
    errors: GraderErrors
    execution_time: float
    scores: dict[str, float]
    token_usage: int | None
    sampled_model_name: str | None
    reason: str | None  # this and `error` are not among OpenAI's
    error: str | None


class GraderRunResponse(BaseModel):
    reward: float
    sub_rewards: dict[str, float]
    metadata: GraderMetadata
    model_grader_token_usage_per_model: dict[str, dict[str, int]]


def as_openai_has_it(grader: dict[str, Any]) -> dict[str, Any]:
    """Return a stored grader without its nulls, and with the name that OpenAI's client requires."""
    shown = {"name": grader["type"]} | {name: value for name, value in grader.items() if value is not None}
    if parts := grader.get("graders"):
        shown["graders"] = {key: as_openai_has_it(part) for key, part in parts.items()}
    return shown


@router.post("/validate")
@admitted(GRADERS)
def validate_grader(body: GraderToValidate, context: Service) -> ValidGrader:
    """Refuse a grader that a job would refuse without seeing its data."""
    spec = context.confined(Spec.parse({"base_model": "a/b", "dataset_id": "none", "grader": body.grader}))
    check_graders(context, spec.graders())
    return ValidGrader(grader=as_openai_has_it(body.grader.model_dump(mode="json")))


@router.post("/run")
@admitted(GRADERS)
async def run_openai_grader(body: GraderRun, request: Request, context: Service) -> GraderRunResponse:
    """Grade one answer as a job would."""
    grader, result = body.grader, await logic.run_grader(context, request, body)
    models = {judge.model for _, judge in judges_in({"grader": grader})}
    model = models.pop() if len(models) == 1 else None
    metadata = GraderMetadata(
        name=grader.title,
        type=grader.type,
        errors=_errors(grader, result),
        execution_time=result.seconds,
        scores=result.parts,
        token_usage=result.judge_tokens or None,
        sampled_model_name=model,
        reason=result.reason,
        error=result.error,
    )
    return GraderRunResponse(
        reward=result.reward,
        sub_rewards=result.parts,
        metadata=metadata,
        model_grader_token_usage_per_model={model: {"total_tokens": result.judge_tokens}} if model else {},
    )


def _errors(grader: Grader, result: GraderResult) -> GraderErrors:
    if not (error := result.error):
        return GraderErrors()
    if result.timed_out:
        return GraderErrors(unresponsive_reward_error=True)
    if grader.type == "python":
        return GraderErrors(python_grader_runtime_error=True, python_grader_runtime_error_details=error)
    if grader.type != "score_model":
        return GraderErrors(other_error=True)
    if result.judge_tokens:  # so the model did reply
        return GraderErrors(model_grader_parse_error=True)
    return GraderErrors(model_grader_server_error=True, model_grader_server_error_details=error)
