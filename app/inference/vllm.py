"""Handing chats to the operator's vLLM, and loading adapters into it.

The requests follow `entrypoints/openai` and `entrypoints/serve/lora` in the source of vLLM 0.33.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import httpx
from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from app.inference import schemas
from app.inference.models import Model
from app.inference.vllm_adapters import Adapter, AdapterFolder
from app.responses import EVENTS, UNBUFFERED, error_body
from app.store.store import Store
from loraworks.errors import BusyError, InputError, LoraworksError, UnavailableError
from loraworks.formats import outputs
from loraworks.spec import Spec

log = logging.getLogger(__name__)

MAX_CHATS_PER_KEY = 256
_LOADS = 3  # behind a load balancer, a chat may reach another server than its adapter did
_QUICK_SECONDS = 10
# vLLM would take these from the base model's generation_config.json.
_NO_OTHER_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
_SAMPLING = {"temperature", "top_p", "frequency_penalty", "presence_penalty"}
# vLLM passes `chat_template_kwargs` to `apply_chat_template`, which takes these names as its own arguments.
_NOT_VARIABLES = re.compile(
    r"chat_template|conversation|continue_final_message|tokenize|tokenizer_kwargs|sanitize_control_tokens"
    r"|padding|truncation|max_length|return_\w+"
)


@dataclass(frozen=True)
class VllmModel:
    """How to ask vLLM for one of our models."""

    name: str
    adapter: Adapter | None = None  # with the template and the stop tokens of training
    system_prompt: str | None = None
    needs_loading: bool = False


class Vllm:
    def __init__(self, store: Store) -> None:
        settings = store.settings
        self._options: dict[str, Any] = {
            "base_url": str(settings.vllm_url).rstrip("/").removesuffix("/v1"),
            "headers": {"Authorization": f"Bearer {key}"} if (key := settings.vllm_api_key) else {},
            "timeout": httpx.Timeout(settings.hang_seconds, connect=5),
            "trust_env": False,
        }
        # vLLM closes a connection that has been idle for 5 seconds.
        self._http = httpx.AsyncClient(**self._options, limits=httpx.Limits(keepalive_expiry=2))
        self._adapters, self._running = AdapterFolder(store), Counter[str]()

    async def find(self, model: Model, has_pictures: bool) -> VllmModel | None:
        """Return None, and log the cause, if vLLM would not answer as this model does."""
        if isinstance(found := await self._model_or_reason(model, has_pictures), VllmModel):
            return found
        _warn_once(
            f"A model of {model.project.id} is answered by the inference process, not by vLLM. {found}"
        )
        return None

    async def _model_or_reason(self, model: Model, has_pictures: bool) -> VllmModel | str:
        if has_pictures:
            return "The chat has pictures, which vLLM may not scale as they were scaled in training."
        spec = await run_in_threadpool(Spec.parse, model.project.spec)
        if reason := _reason_in_settings(model, spec):
            return reason
        if not (base := await self._name_of_base(spec.base_model)):
            return f"vLLM does not serve its base, {spec.base_model}."
        if model.variant == "stock":
            return VllmModel(base)
        adapter = await run_in_threadpool(self._adapters.fetch, model.project)
        if adapter.template is None:
            return "It has no chat template."
        if model.variant == "base":
            return VllmModel(base, adapter, spec.system_prompt)
        if adapter.problems:
            return " ".join(adapter.problems)
        return VllmModel(model.project.id, adapter, spec.system_prompt, needs_loading=True)

    async def _name_of_base(self, base_model: str) -> str | None:
        with _reaching_vllm():
            listed = await self._http.get("/v1/models", timeout=_QUICK_SECONDS)
            if listed.is_error:
                raise _refusal(listed)
            bases = [card for card in listed.json()["data"] if not card.get("parent")]
            return next((card["id"] for card in bases if base_model in (card["id"], card.get("root"))), None)

    async def answer(
        self, model: VllmModel, request: schemas.ChatRequest, key_id: str, stack: AsyncExitStack
    ) -> Response:
        """Relay a chat. Closing `stack` closes the connection, at which vLLM stops generating."""
        if self._running[key_id] >= MAX_CHATS_PER_KEY:
            raise BusyError(f"{MAX_CHATS_PER_KEY} chats of this key are being answered. Try again shortly.")
        self._running.update([key_id])
        stack.callback(self._running.subtract, [key_id])
        body = await run_in_threadpool(_body, model, request, key_id)
        headers = {"Content-Type": "application/json"}
        with _reaching_vllm():
            for loads_left in range(_LOADS, -1, -1):
                answer = await stack.enter_async_context(
                    self._http.stream("POST", "/v1/chat/completions", content=body, headers=headers)
                )
                if answer.is_error or not request.stream:
                    await answer.aread()
                if not (answer.status_code == 404 and model.needs_loading and loads_left):
                    break
                await self._load(model)
            if answer.is_error:
                raise _refusal(answer)
            if request.stream:
                return StreamingResponse(
                    _chunks(answer, request.model), headers=UNBUFFERED, media_type=EVENTS
                )
            return await run_in_threadpool(lambda: JSONResponse(_as_ours(answer.json(), request.model)))

    async def _load(self, model: VllmModel) -> None:
        assert model.adapter
        adapter = {"lora_name": model.name, "lora_path": str(model.adapter.folder)}
        loaded = await self._http.post("/v1/load_lora_adapter", json=adapter)
        if loaded.is_error and "has already been loaded" not in (message := _message(loaded)):
            raise LoraworksError(
                f"vLLM did not load the adapter: {message} It needs --enable-lora, a --max-lora-rank of at "
                "least the adapter's rank, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and the folder "
                "LORAWORKS_VLLM_ADAPTERS at the path that the API has it."
            )

    def remove_deleted_projects(self) -> None:
        """Delete the copies of their adapters, and have vLLM unload them if it can be reached."""
        for folder in self._adapters.of_deleted_projects():
            with suppress(httpx.HTTPError), httpx.Client(**self._options) as http:
                http.post("/v1/unload_lora_adapter", json={"lora_name": folder.name}, timeout=_QUICK_SECONDS)
            outputs.remove(folder)


def _reason_in_settings(model: Model, spec: Spec) -> str | None:
    if model.variant == "stock":
        return None
    reasons = {
        "It is a checkpoint.": model.step is not None,
        "It is a whole model, and not an adapter.": spec.method == "full",
        f"It was trained on the base in {spec.quantization}.": spec.quantization != "none",
        "It has new tokens.": bool(spec.new_tokens),
        "It has a chat_template of its own, which vLLM would run with no limits.": bool(spec.chat_template),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _check_variables(model: VllmModel, request: schemas.ChatRequest) -> None:
    """Refuse a name that vLLM would ignore, or would obey: it would run `chat_template` as the template."""
    template = model.adapter.template if model.adapter else None
    words = set(re.findall(r"\w+", template)) if template else None
    for name in request.chat_template_kwargs:
        if _NOT_VARIABLES.fullmatch(name) or (words and name not in words):
            raise InputError(
                f"chat_template_kwargs sets {name[:40]}, which the chat template does not read. "
                "Leave it out.",
                "chat_template_kwargs",
            )


def _body(model: VllmModel, request: schemas.ChatRequest, key_id: str) -> str:
    _check_variables(model, request)
    body = request.model_dump(exclude_unset=True, by_alias=True) | request.model_dump(include=_SAMPLING)
    # vLLM refuses these where they can have no effect.
    for name, needed in (("tool_choice", "tools"), ("stream_options", "stream")):
        if not body.get(needed):
            body.pop(name, None)
    if named := request.response_format.json_schema:  # vLLM needs both of these, which a caller may leave out
        body["response_format"]["json_schema"] |= {"name": named.name or "answer", "schema": named.schema_}
    messages = [
        each | {"role": "system"} if each["role"] == "developer" else each for each in body["messages"]
    ]
    if model.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": model.system_prompt})
    # With a salt, one key cannot tell from vLLM's speed which prompts another has sent. It refuses an
    # empty salt, and the id is empty until a key exists.
    body |= _NO_OTHER_SAMPLING | {"model": model.name, "messages": messages, "cache_salt": key_id or "none"}
    if model.adapter:
        body |= {"chat_template": model.adapter.template, "stop_token_ids": model.adapter.stop_ids}
    return json.dumps(body)


def _as_ours(completion: dict[str, Any], name: str) -> dict[str, Any]:
    """Give a completion or a chunk the caller's name for the model, and our name for its reasoning."""
    for choice in completion["choices"]:
        message = choice.get("message") or choice.get("delta") or {}
        if reasoning := message.pop("reasoning", None):
            message["reasoning_content"] = reasoning
    return completion | {"model": name}


async def _chunks(answer: httpx.Response, name: str) -> AsyncIterator[str]:
    try:
        with _reaching_vllm():
            async for data in _event_data(answer):
                if data == b"[DONE]":
                    yield "data: [DONE]\n\n"
                    return
                if "error" in (chunk := json.loads(data)):
                    raise LoraworksError(f"vLLM failed: {chunk['error']['message']}")
                yield f"data: {json.dumps(_as_ours(chunk, name))}\n\n"
        raise UnavailableError("vLLM ended its answer early. Ask again.")
    except LoraworksError as error:
        yield f"data: {json.dumps(error_body(error))}\n\n"


async def _event_data(answer: httpx.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for part in answer.aiter_bytes():  # `aiter_lines` would also split at U+2028, which JSON may hold
        *lines, rest = (rest + part).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()


@contextmanager
def _reaching_vllm() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise UnavailableError("vLLM is not answering. Start it, or check LORAWORKS_VLLM_URL.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise LoraworksError("The server at LORAWORKS_VLLM_URL does not answer as vLLM does.") from error


def _message(refused: httpx.Response) -> str:
    try:
        return f"{refused.json()['error']['message'][:1000].rstrip('.')}."
    except (ValueError, KeyError, TypeError):
        return f"It answered {refused.status_code} {refused.reason_phrase}."


def _refusal(refused: httpx.Response) -> LoraworksError:
    message, status = _message(refused), refused.status_code
    if status in (401, 403):
        return LoraworksError("vLLM refused this service's key. Set LORAWORKS_VLLM_API_KEY to its --api-key.")
    if "--trust-request-chat-template" in message:
        return LoraworksError(
            "vLLM refused the run's chat template. Start it with --trust-request-chat-template."
        )
    if status in (400, 422):
        return InputError(f"vLLM refused the request: {message}")
    return (UnavailableError if status in (429, 502, 503, 504) else LoraworksError)(f"vLLM failed: {message}")
