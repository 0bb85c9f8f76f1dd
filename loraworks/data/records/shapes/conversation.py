"""A whole conversation in one column. This module also has what all shapes with turns share."""

from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.chat_markers import without_templating
from loraworks.data.records.content_parts import read_content
from loraworks.data.records.messages import check_length
from loraworks.data.records.record import Message, Record
from loraworks.data.records.shapes.shape import RowParts, Shape, names
from loraworks.data.records.tools import read_tools
from loraworks.data.records.values import as_json, as_text, is_blank, parsed_if_possible, texts_in

NO_ANSWER = "it has no assistant turn to learn from."

MESSAGES = names("messages conversations conversation")
SHARED_PARTS = {
    "system": names("system system_prompt", "system_message"),
    "tools": names("tools functions", "toolconfig tool_config"),
    "chat_template_kwargs": names("chat_template_kwargs"),
}


def build(row: RowParts) -> Record:
    return complete(Record(row.read_messages("messages", row.take("messages"))), row)


def complete(record: Record, row: RowParts) -> Record:
    """Add the parts that any conversation may have, such as its system prompt and tools, and check it."""
    if not record.messages:
        raise RowError(NO_ANSWER)
    messages = record.messages = untemplated(record.messages, row)
    if system := _add_shared_parts(record, messages, row) if row.values else "":
        system = untemplated([{"role": "system", "content": system}], row)[0]["content"]
    if messages[0]["role"] != "system":
        if system := system if system.strip() else row.spec.system_prompt or "":
            messages.insert(0, {"role": "system", "content": system})
    elif system.strip() and system.strip() not in messages[0]["content"]:
        row.notes.append("some rows have both a system column and a system turn. The turn is used.")
    _check_turns(record.turns(), row)
    return record


def untemplated(messages: list[Message], row: RowParts) -> list[Message]:
    """Remove a chat template's markers from the turns, so that they are not rendered twice."""
    if (turns := without_templating(messages)) is not messages:
        row.notes.append(
            "some turns already have a chat template's markers. Those are removed, so that the model's own "
            "template is applied once."
        )
    return turns


def _add_shared_parts(record: Record, messages: list[Message], row: RowParts) -> str:
    """Return the row's system prompt."""
    if (tools := row.take("tools")) is not None:
        record.tools = read_tools(tools, row.unused_in("tools"))
    if kwargs := as_json(row.take("chat_template_kwargs"), '"chat_template_kwargs"'):
        if not isinstance(kwargs, dict):
            raise RowError('"chat_template_kwargs" should be an object, such as {"enable_thinking": false}.')
        record.chat_template_kwargs = kwargs
    users, answers = ([m for m in messages if m["role"] == role] for role in ("user", "assistant"))
    if users and "passage" in row.values:
        passage = _passage(row.take("passage"))
        if passage.strip() and passage.strip() not in users[-1]["content"]:
            users[-1]["content"] = f"{passage}\n\n{users[-1]['content']}"
    if answers and (reasoning := as_text(row.take("reasoning"), "the reasoning")):
        answers[-1]["reasoning_content"] = reasoning
    return _system_prompt(row.take("system"), row)


def _passage(cell: Any) -> str:
    """Several passages, such as retrieved documents, are joined by blank lines."""
    return "\n\n".join(texts_in(cell)) if isinstance(cell, list | dict) else as_text(cell, "the passage")


def _system_prompt(cell: Any, row: RowParts) -> str:
    """Anthropic and Bedrock give a list of text parts, and Gemini a message that has one."""
    if _holds_parts(parsed := parsed_if_possible(cell)):
        cell = parsed
    if not isinstance(cell, list | dict):
        return as_text(cell, "the system prompt")
    unused = row.unused_in("system")
    if isinstance(cell, dict) and "parts" in cell:
        unused.add_others(cell, ("role", "parts"))
        cell, unused = cell["parts"], unused.inside("parts")
    parts = cell if isinstance(cell, list) else [cell]
    what = "the system prompt"
    texts = (read_content(part, what, unused).only_text(what) for part in parts if not is_blank(part))
    return "\n\n".join(filter(None, texts))


def _holds_parts(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(part, dict) and "text" in part for part in value)
    return isinstance(value, dict) and "parts" in value


def _check_turns(turns: list[Message], row: RowParts) -> None:
    check_length(turns)
    answered = False
    for number, message in enumerate(turns, 1):
        if message["role"] != "assistant":
            continue
        answered = True
        if message.get("weight") != 0:
            if not message["content"].strip() and "tool_calls" not in message:
                raise RowError(
                    f"message {number} is an empty answer, which would teach the model to say nothing."
                )
        elif row.spec.train_on == "all":
            raise RowError(
                f"message {number} is marked as not to be trained, but train_on=all trains every turn. "
                "Set train_on=assistant."
            )
        else:
            row.notes.append("some answers are marked as not to be trained, so they are only context.")
    if not answered and row.spec.train_on != "all" and not row.spec.heads:
        raise RowError(NO_ANSWER)


SHAPE = Shape("messages", build, {"messages": MESSAGES}, SHARED_PARTS | {"passage": (), "reasoning": ()})
