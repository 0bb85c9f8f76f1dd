"""Reading the pictures of a conversation, and putting each in its place.

A user's turn that has pictures lists them under `pictures`, and has a `PICTURE` character where each stands
in its text. `read_messages` lists them as the row wrote them, and `with_pictures` makes each a `PictureFile`.
"""

import base64
import binascii
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any
from urllib.parse import unquote

from loraworks.data import limits
from loraworks.data.readers.picture_files import PictureFiles
from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import PICTURE, Message, PictureFile, Record
from loraworks.system.picture_data import image_part

MARKER = "<image>"  # where a picture from a column goes, as LlamaFactory and LLaVA write it

BASE64 = re.compile(r"(?:data:[^,]{0,100};base64,|(?=iVBORw0KGgo|/9j/|UklGR))", re.IGNORECASE)
_ADDRESS = re.compile(r"(?!file://)[a-z][a-z0-9+.-]+://|//|www\.", re.IGNORECASE)
_HAS_RESERVED_CHARACTER = "its text has the character U+FDD0, which cannot go with pictures. Remove it."


class PictureReader:
    """Reads pictures as rows give them. With no `files`, a picture must be in its row."""

    def __init__(self, files: PictureFiles | None = None) -> None:
        self._files = files
        self.digests: dict[str, str | None] = {}  # of each file that was looked for, or None if unreadable

    def read(self, picture: Any, number: int, table: str = "") -> PictureFile:
        name = f"picture {number}"
        if isinstance(picture, str) and (prefix := BASE64.match(picture := picture.strip())):
            picture = _decoded(picture[prefix.end() :], name)
        if isinstance(picture, bytes):
            return PictureFile(name, _digest(picture), partial(bytes, picture))
        if not isinstance(picture, str):
            raise RowError(f"{name} should be a file's path, a data URL or a file's bytes.")
        if _ADDRESS.match(picture):
            advice = "put it in a zip or a folder with the table, or " * bool(self._files)
            raise RowError(
                f"{name} is a web address, which is never fetched. Download it, and {advice}write it as a "
                "data URL."
            )
        if picture[:5].lower() == "data:" or not self._files:
            raise RowError(f'{name} should be a data URL, which starts as "data:image/png;base64," does.')
        return self._from_file(self._files, self._files.candidates(table, picture))

    def _from_file(self, files: PictureFiles, names: list[str]) -> PictureFile:
        name = next(filter(files.has, names), names[0])
        self.digests |= dict.fromkeys(names[: names.index(name)] if files.has(name) else names)
        if not (digest := self.digests.setdefault(name, None)):
            digest = self.digests[name] = _digest(files.read(name))
        return PictureFile(f'the picture "{name}"', digest, partial(files.read, name))


def are_unchanged(files: PictureFiles, digests: dict[str, str | None]) -> bool:
    """Say whether the files are as they were when a `PictureReader` had these `digests`."""
    try:
        return all(
            digest == (_digest(files.read(name)) if files.has(name) else None)
            for name, digest in digests.items()
        )
    except RowError:
        return False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _decoded(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(unquote(text) + "==", altchars="-_" if "_" in text or "-" in text else None)
    except (binascii.Error, ValueError):
        raise RowError(f"{name} is not valid base64. Encode the whole file again.") from None


def with_pictures(
    record: Record,
    read: Callable[[Any, int], PictureFile],
    listed: Sequence[Any] = (),
    expects_markers: bool = False,
) -> Record:
    """Return a conversation with its pictures read. `listed` are those of the row's columns.

    They go where the text has `<image>` or an empty image part, or else before the first user turn's text.
    `<image>` is ordinary text, unless there are such pictures or `expects_markers` is set.
    """
    turns = record.turns()
    if not (listed or expects_markers or any("pictures" in turn for turn in turns)):
        return record
    if any(PICTURE in turn["content"] and "pictures" not in turn for turn in turns):
        raise RowError(_HAS_RESERVED_CHARACTER)
    if any("pictures" in turn for turn in (*(record.chosen or ()), *(record.rejected or ()))):
        raise RowError("it has a picture inside an answer of a preference pair. Move it into the prompt.")
    messages = [_with_markers_read(m) if listed or expects_markers else m for m in record.messages or ()]
    places = sum(each is None for message in messages for each in message.get("pictures", ()))
    if listed and not places:
        messages = _with_leading_pictures(messages, len(listed))
    elif places != len(listed):
        raise RowError(
            f"it has {places} {MARKER} marker(s) or empty image part(s), but lists {len(listed)} picture(s). "
            "They must match."
        )
    if sum(len(message.get("pictures", ())) for message in messages) > limits.PICTURES_IN_ROW:
        raise RowError(f"it has more than the limit of {limits.PICTURES_IN_ROW} pictures. Split it up.")
    remaining, numbers = iter(listed), count(1)
    return replace(record, messages=[_with_files(m, remaining, numbers, read) for m in messages])


def _with_markers_read(message: Message) -> Message:
    if message["role"] != "user" or MARKER not in message["content"]:
        return message
    own = iter(message.get("pictures", ()))
    marks = re.findall(f"{MARKER}|{PICTURE}", message["content"])
    pictures = [None if mark == MARKER else next(own, None) for mark in marks]
    return message | {"content": message["content"].replace(MARKER, PICTURE), "pictures": pictures}


def _with_leading_pictures(messages: list[Message], pictures: int) -> list[Message]:
    if (first := next((n for n, m in enumerate(messages) if m["role"] == "user"), None)) is None:
        raise RowError("it has pictures, but no user turn to put them in.")
    turn = messages[first]
    changed = {
        "content": PICTURE * pictures + turn["content"],
        "pictures": [None] * pictures + turn.get("pictures", []),
    }
    return [*messages[:first], turn | changed, *messages[first + 1 :]]


def _with_files(
    message: Message, listed: Iterator[Any], numbers: Iterator[int], read: Callable[[Any, int], PictureFile]
) -> Message:
    if "pictures" not in message:
        return message
    if message["content"].count(PICTURE) != len(message["pictures"]):
        raise RowError(_HAS_RESERVED_CHARACTER)
    given = (next(listed) if each is None else each for each in message["pictures"])
    return message | {"pictures": [read(each, next(numbers)) for each in given]}


def with_embedded_pictures(messages: list[Message]) -> list[Message]:
    """Read the pictures of a conversation that comes with no files, as a chat's does."""
    return with_pictures(Record(messages), PictureReader().read).messages or []


def as_parts(message: Message, part_of: Callable[[PictureFile], dict[str, Any]]) -> Message:
    """Return a message whose content is a list of parts, if it has pictures."""
    if "pictures" not in message:
        return message
    parts, texts = [], message["content"].split(PICTURE)
    for text, picture in zip(texts, [*message["pictures"], None], strict=True):
        parts += [{"type": "text", "text": text}] * bool(text) + ([part_of(picture)] if picture else [])
    return {name: value for name, value in message.items() if name != "pictures"} | {"content": parts}


def with_data_urls(record: Record) -> Record:
    """Return a record that can be written as JSON, with its pictures as OpenAI's `image_url` parts."""
    messages = record.messages and [
        as_parts(m, lambda each: image_part(each.read())) for m in record.messages
    ]
    return replace(record, messages=messages)


def with_picture_names(message: Message) -> Message:
    """Return a message whose text names its pictures, for a report."""
    if "pictures" not in message:
        return message
    parts = as_parts(message, lambda picture: {"text": f"[{picture.name.removeprefix('the ')}] "})
    return parts | {"content": "".join(part["text"] for part in parts["content"])}
