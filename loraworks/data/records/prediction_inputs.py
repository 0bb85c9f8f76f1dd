"""Reading the input of a prediction in the same way as a row of the training data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.pictures import PictureReader, with_pictures
from loraworks.data.records.record import Record
from loraworks.data.records.shapes import conversation, sentence_pair
from loraworks.data.records.shapes.shape import RowParts
from loraworks.spec import DataSpec


def read_to_the_end(record: Record) -> Record:
    """Return a record that the heads read up to its last turn.

    A conversation is rendered up to its last trained answer. So if a question follows the answers, they
    become context.
    """
    if not record.messages or record.messages[-1]["role"] == "assistant":
        return record
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in record.messages]
    return replace(record, messages=turns)


def input_record(given: Any, spec: DataSpec, chat: bool) -> Record:
    """Read a text, a list of messages or a sentence pair. With `chat`, a text is the user's turn."""
    if isinstance(given, Mapping):
        if given.keys() != {"text", "text_pair"}:
            raise RowError('a sentence pair should have exactly the keys "text" and "text_pair".')
        return sentence_pair.SHAPE.build(RowParts(dict(given), spec))
    if isinstance(given, str) and not chat:
        return Record(text=given)
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return with_pictures(conversation.build(RowParts({"messages": messages}, spec)), PictureReader().read)
