"""The record: the one type that a row of any shape becomes."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

IGNORED = -100  # the label of a token that is not trained, as in transformers
PICTURE = "\ufdd0"  # stands for a picture in a turn's text. Unicode keeps it for a program's own use.

# A message in OpenAI's format. It has `role` and `content`, and may have `reasoning_content`,
# `tool_calls`, `tool_call_id`, `name`, `weight` and `pictures`.
Message = dict[str, Any]
# The tools that a conversation may call, each as `{"type": "function", "function": its schema}`.
Tools = list[dict[str, Any]] | None

_CONTENT_FIELDS = (
    *("messages", "tools", "chosen", "rejected", "label", "chat_template_kwargs"),
    *("text", "text_pair", "trained_spans", "input_ids", "labels", "targets"),
)


@dataclass(frozen=True)
class PictureFile:
    """A picture that has not been decoded. Two with the same content are equal."""

    name: str = field(compare=False)  # as a message calls it: `picture 2`, or `the picture "a.png"`
    digest: str
    read: Callable[[], bytes] = field(compare=False)


def pictures_of(messages: Iterable[Message]) -> tuple[PictureFile, ...]:
    return tuple(picture for message in messages for picture in message.get("pictures", ()))


class CalledFunction(dict[str, Any]):
    """The `name` and the parsed `arguments` of a tool call.

    It remembers how the file wrote them, because the held-out split is decided by that text. If the
    text changed, a resumed run would train on rows that it had held out.
    """

    as_written: dict[str, Any]


@dataclass(slots=True)
class Record:
    """One example: a conversation, a preference pair, a text or a list of token ids."""

    messages: list[Message] | None = None
    tools: Tools = None
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    label: bool | None = None  # whether the last answer of `messages` is good, for KTO
    text: str | None = None
    text_pair: str | None = None  # the second text of a sentence pair
    trained_spans: list[tuple[int, int]] | None = None  # the characters of `text` to train, if not all
    input_ids: list[int] | None = None
    labels: list[int] | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # variables that this row passes to the chat template

    row: int = 0  # its index among the dataset's rows, from 0
    place: str = ""  # its file and line, for error messages
    continues: bool = False  # whether the next record goes on with the same long text
    chat_marker: str | None = None  # if `text` is a rendered conversation, a marker of its format
    difficulty: float = 0.0
    key: int = 0  # see `content_key`
    targets: dict[str, Any] | None = None  # each head's label, by the head's name
    item: dict[str, Any] | None = None  # the whole row, if `messages` is a prompt whose answers are graded
    extra: Any = None  # the cell that the reader's caller asked for

    def to_json(self) -> dict[str, Any]:
        return {name: value for name in _CONTENT_FIELDS if (value := getattr(self, name)) is not None}

    def turns(self) -> list[Message]:
        """Return all its messages, including both sides of a preference pair."""
        return [*(self.messages or ()), *(self.chosen or ()), *(self.rejected or ())]

    def pictures(self) -> tuple[PictureFile, ...]:
        return pictures_of(self.messages or ())

    def prompt_turns(self) -> list[Message]:
        """Return the messages before the last answer, or all of them if they do not end in one."""
        messages = self.messages or []
        return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages

    def last_answer(self) -> int:
        """Return the index of the last assistant turn in `messages`."""
        return max(n for n, message in enumerate(self.messages or ()) if message["role"] == "assistant")

    def texts(self, role: str | None = None) -> list[str]:
        """Return all the text in the record. In a conversation, `role` selects one role's turns."""
        if self.text is not None:
            return [self.text] if self.text_pair is None else [self.text, self.text_pair]
        if self.input_ids is not None:
            return [" ".join(map(str, self.input_ids))]
        found = []
        for message in self.turns():
            if role in (None, message["role"]):
                found.append(message["content"])
                if "reasoning_content" in message:
                    found.append(message["reasoning_content"])
                for call in message.get("tool_calls", ()):
                    function = getattr(call["function"], "as_written", call["function"])
                    found.append(json.dumps(function, ensure_ascii=False))
        return found


def content_key(record: Record) -> int:
    """Return a hash that is equal for records that differ only in case and whitespace.

    Raises `UnicodeEncodeError` if the record has text that is not valid Unicode.
    """
    if record.tools:
        json.dumps(record.tools, ensure_ascii=False).encode()
    texts = [*record.texts(), *(picture.digest for picture in record.pictures())]
    words = " ".join(" \0 ".join(texts).casefold().split())
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest())
