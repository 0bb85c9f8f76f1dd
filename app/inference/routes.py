"""OpenAI's routes for models and chat."""

from functools import partial
from typing import Any

import httpx
from fastapi import APIRouter, FastAPI, Request, Response

from app.admission import CHAT, LISTINGS, AdmittedRoute, admitted, run_charged
from app.context import Service
from app.inference import completions, models, pictures, schemas
from app.inference.dispatcher import ChatDispatcher
from app.inference.running import PendingChat
from app.inference.schema_checks import check_schemas
from app.inference.vllm import Vllm
from app.openai_base import Listing
from app.responses import EVENTS
from app.store.store import Store
from app.store.tables import ProjectRow

router = APIRouter(tags=["chat"], route_class=AdmittedRoute)

_MAX_LISTED = 1000


def add_inference(app: FastAPI, store: Store, url: str | None) -> None:
    """Send chats to the service at `url`, or else to a child process that the first chat starts."""
    options: dict[str, Any] = {
        "timeout": httpx.Timeout(None, connect=5),
        "limits": httpx.Limits(max_keepalive_connections=0),
        "trust_env": False,
    }
    app.state.inference = httpx.AsyncClient(base_url=url, **options) if url else ChatDispatcher(store)
    app.state.vllm = Vllm(store) if store.settings.vllm_url else None


def _describe(name: str, project: ProjectRow) -> schemas.ChatModel:
    return schemas.ChatModel(id=name, created=int(project.job.completed_at or 0))


@router.get("/models")
@admitted(LISTINGS)
def list_models(context: Service) -> Listing[schemas.ChatModel]:
    """The tuned models of the newest 1,000 completed projects that can chat, and then their bases."""
    with context.database.read() as session:
        found = session.scalars(models.able_to_chat(context).limit(_MAX_LISTED)).all()
    names = {models.tuned_name(project): project for project in found}
    for project in found:
        names.setdefault(project.spec["base_model"], project)
    return Listing(data=[_describe(*each) for each in names.items()], has_more=False)


@router.get("/models/{id:path}")
def get_model(id: str, context: Service) -> schemas.ChatModel:
    """Describe a model. The id may be any name that chat accepts."""
    return _describe(id, models.find(context, id).project)


@router.post(
    "/chat/completions",
    response_model=schemas.ChatCompletion,
    responses={200: {"content": {EVENTS: {}}}},
)
@admitted(CHAT)
async def create_chat_completion(body: schemas.ChatRequest, request: Request, context: Service) -> Response:
    """Answer a conversation.

    `model` is a `fine_tuned_model` or a completed project's id. Add `:base` to ask that project's base
    model.
    """
    model, inference = await run_charged(models.find, context, body.model), request.app.state.inference
    await run_charged(check_schemas, context, body)
    respond = partial(pictures.holding, context.caller.id, picture_bytes := body.picture_bytes())
    if (vllm := request.app.state.vllm) and (served := await vllm.find(model, bool(picture_bytes))):
        return respond(partial(vllm.answer, served, body, context.caller.id))
    if not isinstance(inference, ChatDispatcher):
        key = request.headers.get("authorization", "").encode("ascii", "ignore").decode()
        return respond(partial(completions.forward, inference, body, key))
    base_model = await run_charged(models.base_of, context, model.project)
    chat = PendingChat(context.caller.id, model, base_model, await run_charged(body.generation_options))
    return respond(partial(completions.generate, inference, chat, body))
