"""Writing a chat request, and reading its stream."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx

from loraworks.client.connection import error_in
from loraworks.errors import InputError, UnavailableError
from loraworks.system.picture_data import image_part


def _image_part(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a picture file as a part of a message's content."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the picture {path}: {error.strerror}. Name a file on this machine.", "images"
        ) from None
    return image_part(content)


def with_images(turn: Mapping[str, Any], images: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
    """Return a user's turn with these picture files ahead of its text."""
    if turn.get("role") != "user":
        raise InputError("images go into the last message, which must be the user's. End with one.", "images")
    content = turn.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**turn, "content": [*map(_image_part, images), *parts]}


def request_body(
    model: str, messages: str | Sequence[Mapping[str, Any]], options: dict[str, Any]
) -> dict[str, Any]:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    options = dict(options)
    if images := options.pop("images", None):
        files = [images] if isinstance(images, str | os.PathLike) else images
        turns[-1:] = [with_images(turns[-1] if turns else {}, files)]
    return options | {"model": model, "messages": turns}


def refuse_what_text_would_lose(options: dict[str, Any], takes_calls: bool) -> None:
    asked = {
        "tools": options.get("tools") and options.get("tool_choice") != "none" and not takes_calls,
        "n": options.get("n") not in (None, 1),
        "logprobs": options.get("logprobs"),
    }
    for name in filter(asked.get, asked):
        also = ", or pass on_tool_call" if name == "tools" else ""
        raise InputError(f"{name} asks for more than one text. Call chat_completion{also}.", name)


def read_stream(
    response: httpx.Response,
    on_reasoning: Callable[[str], None] | None,
    on_tool_call: Callable[[dict[str, Any]], None] | None,
) -> Iterator[str]:
    """Yield the parts of the answer's text. Tool calls are passed on at the end, when they are whole."""
    calls: dict[int, dict[str, Any]] = {}
    for delta in _deltas(response):
        if on_reasoning and delta.get("reasoning_content"):
            on_reasoning(delta["reasoning_content"])
        if delta.get("content"):
            yield delta["content"]
        for part in delta.get("tool_calls") or ():  # vLLM sends a call in several parts
            empty = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
            function = calls.setdefault(part["index"], empty)["function"]
            for key in function:
                function[key] += (part.get("function") or {}).get(key) or ""
    if on_tool_call:
        for call in calls.values():
            on_tool_call(call)


def _deltas(response: httpx.Response) -> Iterator[dict[str, Any]]:
    try:
        with closing(response):
            for data in (line[6:] for line in response.iter_lines() if line.startswith("data: ")):
                if data == "[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise error_in(chunk)
                yield from (choice["delta"] for choice in chunk["choices"])
    except (httpx.TransportError, json.JSONDecodeError):
        pass
    raise UnavailableError("The answer broke off. Ask again.")
