"""Reading a list of messages in any trainer's or vendor's format, and converting it to OpenAI's."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from loraworks.data import limits
from loraworks.data.readers.rows import RowError
from loraworks.data.records.content_parts import Content, read_content, reply_text
from loraworks.data.records.record import Message
from loraworks.data.records.tools import read_calls
from loraworks.data.records.unused_fields import UnusedFields, first_key
from loraworks.data.records.values import as_flag, as_json, as_text, parsed_if_possible
from loraworks.spec.message_keys import CONTENT_KEYS, ROLE_KEYS

_CALL_ROLES = ("function_call", "tool_call")  # the content of such a turn is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALL_ROLES), "assistant"
    ),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALL_ROLES}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keys that say whether a turn is trained, each with the value that means that it is.
_TURN_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "learn", "compute_loss", "calculate_loss"), True),
    "masked": False,
}
# The keys of an object that holds a user's turn and the answer to it.
_EXCHANGE_KEYS = (
    ("human", "user", "input", "question", "prompt", "query", "instruction"),
    ("assistant", "gpt", "bot", "output", "answer", "response", "completion"),
)
_RESPONSES_API_ITEMS = ("function_call", "function_call_output")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def role_of(item: Any) -> str | None:
    """Return the usual name of the role of a message that has not been read yet, if it is a known one."""
    named = item.get("role") or item.get("from") if isinstance(item, dict) else None
    return _ROLES.get(named.lower()) if isinstance(named, str) else None


def messages_in(cell: Any) -> list[Any]:
    """Return the messages that a cell holds, also as the text of a list, or [] if it holds none."""
    value = parsed_if_possible(cell)
    if isinstance(cell, str):
        return value if isinstance(value, list) and all(map(role_of, value)) else []
    items = value if isinstance(value, list) else [value]
    return items if items and is_message(items[0]) else []


def read_messages(
    value: Any,
    what: str,
    roles: Mapping[str, str],
    unused: UnusedFields | None = None,
    trained: Sequence[bool] | None = None,
) -> list[Message]:
    """Read a list of messages. `trained` says, for each item of the list, whether it may be trained."""
    items = as_json(value, what)
    if not isinstance(items, list) or not items:
        raise RowError(f'{what} should be a list of messages, such as [{{"role": "user", "content": "Hi"}}].')
    check_length(items)
    if trained is not None and len(trained) != len(items):
        raise RowError(f"it has {len(trained)} flags for {len(items)} messages. They must match.")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        start = len(messages)
        if not roles and (message := _plain_message(item)):
            messages.append(message)
        else:
            _add_item(messages, item, f"message {number}", roles, unused or UnusedFields([]))
        if trained is not None and not trained[number - 1]:
            for message in messages[min(start, len(messages) - 1) :]:
                message |= {"weight": 0} if message["role"] == "assistant" else {}
    return messages


def check_length(messages: Sequence[object]) -> None:
    if len(messages) > limits.MESSAGES:
        raise RowError(f"it has more than the limit of {limits.MESSAGES:,} messages. Split the conversation.")


def _plain_message(item: Any) -> Message | None:
    """Read a message that has only a usual role and a text. Most do, and this is the quick way."""
    if type(item) is dict and len(item) == 2:
        named, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
        if type(named) is str and type(content) is str and named in _PLAIN_ROLES:
            return {"role": _PLAIN_ROLES[named], "content": content}
    return None


def _add_item(
    messages: list[Message], item: Any, what: str, roles: Mapping[str, str], unused: UnusedFields
) -> None:
    """Append the messages that one item of the list holds."""
    if isinstance(item, list) and len(item) == 2:
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict):
        raise RowError(f'{what} should be an object with a "role" and a "content".')
    user_key, answer_key = (first_key(item, keys) for keys in _EXCHANGE_KEYS)
    if user_key and answer_key and not is_message(item):
        if item.get("system"):
            messages.append({"role": "system", "content": as_text(item["system"], f"{what}'s system")})
        messages.append({"role": "user", "content": as_text(item[user_key], f"{what}'s {user_key}")})
        rest = {key: value for key, value in item.items() if key not in ("system", user_key, answer_key)}
        _add_message(messages, rest | {"role": "assistant", "content": item[answer_key]}, what, {}, unused)
    elif item.get("type") in _RESPONSES_API_ITEMS and not is_message(item):
        content = read_content(item, what, unused)
        if content.calls:
            _add_calls(messages, {"role": "assistant", "content": "", "tool_calls": content.calls})
        add_replies(messages, content.replies)
    else:
        _add_message(messages, item, what, roles, unused)


def _add_message(
    messages: list[Message], item: dict[str, Any], what: str, roles: Mapping[str, str], unused: UnusedFields
) -> None:
    role_key, content_key = first_key(item, ROLE_KEYS), first_key(item, CONTENT_KEYS)
    if not role_key or not isinstance(named := item[role_key], str):
        advice = _rename_advice({k: v for k, v in item.items() if k != content_key}, "role")
        raise RowError(f'{what} should be an object with a "role" and a "content".{advice}')
    role = roles.get(named) or _ROLES.get(named.strip().lower())
    if role is None:
        raise RowError(_unknown_role(named[:40], what, messages))

    value, inside = item[content_key] if content_key else None, unused.inside(content_key or "content")
    if named in _CALL_ROLES and role == "assistant":
        content = Content(calls=read_calls(value, what, inside))
    elif role == "tool" and content_key != "parts":
        content = Content(reply_text(value, what, inside))
    else:
        content = read_content(value, what, inside)
    if role != "assistant" and (content.calls or content.reasoning):
        raise RowError(f"{what} has a tool call or reasoning, which only an assistant turn can have.")
    if role == "assistant" and content.replies:
        raise RowError(f"{what} has a tool's reply inside an assistant turn. Give the reply its own turn.")

    message: Message = {"role": role, "content": content.text if role == "user" else content.only_text(what)}
    if content.pictures:
        message["pictures"] = content.pictures
    rest = {key: value for key, value in item.items() if key not in (role_key, content_key)}
    for key in [key for key in rest if unused.ignores(key)]:
        unused.add(key, rest.pop(key))
    for key in ("name", "tool_call_id"):
        if text := as_text(rest.pop(key, None) or None, f"{what}'s {key}"):
            message[key] = text
    if role == "assistant":
        message |= _answer_fields(rest, content, what, unused)
    if value is None and "tool_calls" not in message:
        raise RowError(f'{what} has no "content".{_rename_advice(rest, "content")}')
    for key in _TURN_FLAGS.keys() & rest.keys():
        # Only assistant turns are trained, so another turn's flag matters only if it asks for more.
        if as_flag(rest.pop(key)) is _TURN_FLAGS[key]:
            unused.add(f"{key} (on {role} turns)")
    unused.add_others(rest, ())

    add_replies(messages, content.replies)
    if named == "tool_call" and content.calls:
        _add_calls(messages, message)
    elif content.text or not content.replies:
        messages.append(message)


def _rename_advice(unread: Mapping[str, Any], missing: str) -> str:
    """Name the keys of a message that may hold its missing role or content."""
    keys = [f'"{key[:40]}"' for key, value in unread.items() if value and isinstance(value, str)]
    if not keys:
        return ""
    return f' If {" or ".join(keys[:4])} holds its {missing}, rename that key to "{missing}".'


def _answer_fields(rest: dict[str, Any], content: Content, what: str, unused: UnusedFields) -> Message:
    """Take an assistant turn's reasoning, calls and weight out of its remaining keys."""
    fields: Message = {}
    key = next((key for key in _REASONING_KEYS if rest.get(key)), None)
    if reasoning := content.reasoning or (key and as_text(rest.pop(key), f"{what}'s reasoning")):
        fields["reasoning_content"] = reasoning
    key = next((key for key in ("tool_calls", "function_call") if rest.get(key)), None)
    if calls := content.calls or (key and read_calls(rest.pop(key), what, unused.inside(key))):
        fields["tool_calls"] = calls
    for key in [key for key in rest if key in _TURN_FLAGS and rest[key] is not None]:
        value = rest.pop(key)
        if (flag := as_flag(value)) is None or value == -1:
            raise RowError(
                f"{what} has the {key} {str(value)[:20]}. A turn is either trained in full or not at all, "
                "so write 1 or 0."
            )
        fields["weight"] = fields.get("weight", 1) & (flag is _TURN_FLAGS[key])
    return fields


def _add_calls(messages: list[Message], message: Message) -> None:
    """Append calls that were written as a turn of their own. They join an answer just before them."""
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and last.get("weight", 1) == message.get("weight", 1):
        messages[-1] = message | last | {"tool_calls": last.get("tool_calls", []) + message["tool_calls"]}
    else:
        messages.append(message)


def add_replies(messages: list[Message], replies: list[Message]) -> None:
    """Append tools' replies. As in OpenAI's format, one that comes in its call's order has no name."""
    for reply in replies:
        check_length(messages)
        earlier = next((n for n, message in enumerate(reversed(messages)) if message["role"] != "tool"), 0)
        calls = messages[-earlier - 1].get("tool_calls", []) if messages else []
        if earlier < len(calls) and calls[earlier]["function"]["name"] == reply.get("name"):
            del reply["name"]
        messages.append(reply)


def _unknown_role(named: str, what: str, earlier: list[Message]) -> str:
    """Suggest the likeliest role. A wrong "assistant" does the most harm, so that needs evidence."""
    last = earlier[-1] if earlier else {}
    if "tool_calls" in last or re.search("tool|func|observ|result|output|env|exec|api", named, re.IGNORECASE):
        role, meaning = "tool", "are a tool's replies"
    elif last.get("role") in ("user", "tool") and not re.search(
        "user|human|custom|client|context|doc|know|retriev|search", named, re.IGNORECASE
    ):
        role, meaning = "assistant", "are what the model should write"
    else:
        role, meaning = "user", "are what the model is given"
    simple = re.fullmatch(r"[\w-]+", named)
    setting = f"roles.{named}={role}" if simple else f"roles={json.dumps({named: role}, ensure_ascii=False)}"
    return (
        f'{what} has the role "{named}". Roles are system, user, assistant and tool, and only assistant '
        f'turns are trained. If the "{named}" turns {meaning}, set {setting}.'
    )
