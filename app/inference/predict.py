"""The route that predicts on a few inputs at once. The process that holds models for chat answers it."""

from contextlib import AsyncExitStack
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from app.admission import PREDICTIONS, AdmittedRoute, admitted, check_size_without_pictures, run_charged
from app.context import Context, Service
from app.inference import completions, models, pictures
from app.inference.dispatcher import ChatDispatcher
from app.inference.predict_schemas import PredictBody, Predictions
from app.inference.running import PendingChat
from app.projects import logic as projects
from app.store.results import summary_of
from loraworks.chat.head_requests import PredictRequest, PredictResult
from loraworks.errors import ConflictError, ModelError

router = APIRouter(prefix="/projects/{id}", tags=["predictions"], route_class=AdmittedRoute)


@router.post("/predict", response_model=Predictions)
@admitted(PREDICTIONS)
async def predict(id: str, body: PredictBody, request: Request, context: Service) -> Response:
    """Each head's label and probabilities for a few inputs. The first request loads the model."""
    model, inference = await run_charged(_with_heads, context, id), request.app.state.inference
    respond = partial(pictures.holding, context.caller.id, await run_charged(_picture_bytes, body))
    if not isinstance(inference, ChatDispatcher):
        path = f"/api/v1/projects/{model.project.id}/predict"
        key = request.headers.get("authorization", "").encode("ascii", "ignore").decode()
        return respond(partial(completions.forward, inference, body, key, path=path))
    base_model = await run_charged(models.base_of, context, model.project)
    pending = PendingChat(context.caller.id, model, base_model, dict(body), kind=PredictRequest)
    return respond(partial(_answer, inference, pending))


def _picture_bytes(body: PredictBody) -> int:
    """Return the size of the pictures. Messages have many forms, in which a data URL may also be text."""
    size = sum(map(len, body.picture_urls()))
    check_size_without_pictures(len(body.model_dump_json(include={"inputs"})) - size, PREDICTIONS)
    return size


def _with_heads(context: Context, project_id: str) -> models.Model:
    with context.database.read() as session:
        project = projects.find(context, session, project_id)
    if (state := project.job.state) != "completed":
        raise ConflictError(
            f"The project has no model yet: its status is {state}. Try when it has completed."
        )
    summary = summary_of(project)
    is_encoder = summary is not None and summary.writes_text is False  # given no head, it infers one
    if not (project.spec["heads"] or is_encoder):
        raise ModelError(
            f"The project {project.id} trained no heads. To generate text, use `loraworks chat` or POST "
            "/v1/chat/completions, or predict on a file."
        )
    return models.Model(project, "tuned")


async def _answer(dispatcher: ChatDispatcher, pending: PendingChat, stack: AsyncExitStack) -> Response:
    stack.callback(setattr, pending, "abandoned", True)
    dispatcher.submit(pending)
    result: PredictResult = await anext(pending.events())
    return Response(await run_in_threadpool(result.model_dump_json), media_type="application/json")
