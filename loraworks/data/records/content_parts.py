"""A message's content as a list of typed parts, as OpenAI, Anthropic, Gemini, Bedrock and others write it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import PICTURE, Message
from loraworks.data.records.tools import read_calls
from loraworks.data.records.unused_fields import UnusedFields, first_key
from loraworks.data.records.values import as_text, is_blank

Part = dict[str, Any]

# Where OpenAI, Anthropic, Gemini, Bedrock, transformers and `datasets` put a picture in an object.
_PICTURE_KEYS = (
    *("bytes", "data", "base64", "image_url", "image", "source", "inlineData", "inline_data"),
    *("url", "path", "value", "file_id"),
)


@dataclass
class Content:
    """What the parts of one message add up to."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)  # tools' replies, each a message of its own
    pictures: list[Any] = field(default_factory=list)  # as `picture_in` gives them

    def only_text(self, what: str) -> str:
        if self.pictures:
            raise RowError(f"{what} has a picture, which only a user's turn can have. Move it to one.")
        return self.text


def read_content(value: Any, what: str, unused: UnusedFields) -> Content:
    """Read a text, a list of parts or a single part. `what` names the message, for errors."""
    if not isinstance(value, list | dict):
        return Content(as_text(value, f"the content of {what}"))
    content = Content()
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, dict):
            content.text += as_text(part, f"a part of {what}")
            continue
        kind = part.get("type") or first_key(part, _PART_READERS) or next(iter(part), "text")
        if not isinstance(kind, str) or kind not in _PART_READERS:
            raise RowError(
                f"{what} has a part of type {str(kind)[:40]}, which is not supported. Only text, pictures, "
                "reasoning and tool calls are read."
            )
        # Gemini and Bedrock put a part's fields under its type, and LlamaFactory under "value".
        key = first_key(part, (kind, "value"))
        if (
            key
            and _PART_READERS[kind] not in (_text, _picture)
            and (isinstance(part[key], dict) or "call" in kind)
        ):
            unused.add_others(part, ("type", key))
            _PART_READERS[kind](part[key], content, what, unused.inside(key))
        else:
            _PART_READERS[kind](part, content, what, unused)
    return content


def _text_of(part: Part, keys: tuple[str, ...], what: str, unused: UnusedFields) -> str:
    if not any(key in part for key in keys):
        raise RowError(f'{what} has a text part with no "text".')
    key = first_key(part, keys)
    unused.add_others(part, ("type", "thought", key))
    return as_text(part[key], f"a part of {what}") if key else ""


def _text(part: Part, content: Content, what: str, unused: UnusedFields) -> None:
    text = _text_of(part, ("text", "value", "content", "refusal"), what, unused)
    if part.get("thought"):  # how Gemini marks reasoning
        content.reasoning += text
    else:
        content.text += text


def _reasoning(part: Part, content: Content, what: str, unused: UnusedFields) -> None:
    if isinstance(part.get("reasoningText"), dict):
        unused.add_others(part, ["reasoningText"])
        part, unused = part["reasoningText"], unused.inside("reasoningText")
    content.reasoning += _text_of(part, ("thinking", "reasoning", "text", "value"), what, unused)


def picture_in(value: Any) -> Any:
    """Return the bytes or the text that give the picture in a content part or a cell, or None."""
    while isinstance(value, dict):
        value = value[key] if (key := first_key(value, _PICTURE_KEYS)) else None
    return None if is_blank(value) else value


def _picture(part: Part, content: Content, what: str, unused: UnusedFields) -> None:
    for inner in (part, part.get("image_url")):
        if isinstance(inner, dict) and inner.get("detail") not in (None, "auto"):
            unused.add("detail")  # max_image_pixels decides that for all pictures
    content.text += PICTURE
    content.pictures.append(picture_in(part))


def _call(part: Any, content: Content, what: str, unused: UnusedFields) -> None:
    content.calls += read_calls(part, what, unused)


def _reply(part: Part, content: Content, what: str, unused: UnusedFields) -> None:
    id_key = first_key(part, ("tool_use_id", "toolUseId", "tool_call_id", "call_id", "id"))
    key = first_key(part, ("content", "response", "output", "value"))
    unused.add_others(part, ("type", "name", id_key, key))
    result = part[key] if key else ""
    if key == "response" and isinstance(result, dict) and len(result) == 1:
        # Gemini takes only objects, so a reply that is plain text comes wrapped in one.
        ((wrapper, inner),) = result.items()
        result = inner if wrapper in ("output", "result", "content") and isinstance(inner, str) else result
    reply = {"role": "tool", "content": reply_text(result, what, unused.inside(key or "content"))}
    if id_key:
        reply["tool_call_id"] = as_text(part[id_key], f"the id of a tool's reply in {what}")
    if part.get("name"):
        reply["name"] = as_text(part["name"], f"the name of a tool in {what}")
    content.replies.append(reply)


def reply_text(result: Any, what: str, unused: UnusedFields) -> str:
    """Return a tool's reply as text. It may be a text, a list of parts, or any other JSON value."""
    if isinstance(result, list) and _are_parts(result):
        return read_content(result, what, unused).only_text(what)
    return _json_text(result, what) if isinstance(result, list | dict) else as_text(result, what)


def _are_parts(items: list[Any]) -> bool:
    """A tool's own list, such as its search results, has no types, even if each result has a "text"."""
    objects = [item for item in items if not isinstance(item, str)]
    return bool(objects) and all(isinstance(item, dict) and _is_part(item) for item in objects)


def _is_part(item: Part) -> bool:
    kinds = ("text", "input_text", "output_text", "json", "image", "image_url", "document", "video")
    keys = [key for key, value in item.items() if value is not None]
    return item.get("type") in kinds or (len(keys) == 1 and keys[0] in kinds)


def _json(part: Part, content: Content, what: str, unused: UnusedFields) -> None:
    content.text += _json_text(part["json"] if list(part) == ["json"] else part, what)


def _json_text(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise RowError(f"{what} holds a value that JSON cannot express. Write it as a string.") from None


def _cache_point(part: Part, content: Content, what: str, unused: UnusedFields) -> None:
    unused.add("type")


# A part is known by its "type", or, if it has none, by its key.
_PART_READERS: dict[str, Callable[[Part, Content, str, UnusedFields], None]] = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _text),
    **dict.fromkeys(("thinking", "reasoning", "reasoningContent"), _reasoning),
    **dict.fromkeys(("tool_use", "toolUse", "tool_call", "functionCall", "function_call"), _call),
    **dict.fromkeys(("tool_result", "toolResult", "tool_response", "function_call_output"), _reply),
    **dict.fromkeys(("functionResponse", "function_response"), _reply),
    **dict.fromkeys(("image_url", "image", "input_image", "inlineData", "inline_data"), _picture),
    "json": _json,
    "cachePoint": _cache_point,
}
