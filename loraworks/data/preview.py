"""Reading the first rows of a dataset, with no model and before any setting is chosen."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import JsonValue

from loraworks.data.images.captions import Captions
from loraworks.data.images.collection import ImageCollection
from loraworks.data.readers.rows import ReadOptions, Row, RowError, RowStats
from loraworks.data.readers.sources import Source, Uploads, find_source
from loraworks.data.records.columns import normalised
from loraworks.data.records.content_parts import read_content
from loraworks.data.records.feedback import LABEL_COLUMNS
from loraworks.data.records.field_names import Hint, hint_of
from loraworks.data.records.inferred_head import with_inferred_head
from loraworks.data.records.picture_columns import has_picture_column
from loraworks.data.records.pictures import BASE64
from loraworks.data.records.reader import take_first_rows
from loraworks.data.records.row_converter import RowConverter
from loraworks.data.records.unused_fields import UnusedFields
from loraworks.data.records.values import as_flag, as_text, is_blank, parsed_if_possible
from loraworks.errors import DataError, InputError, encodable
from loraworks.formats.preview import Content, Preview, PreviewColumn
from loraworks.spec import ImageSpec
from loraworks.system.picture_data import is_picture

_COLUMNS, _CELL_CHARS, _NAME_CHARS = 100, 500, 1024
_LONGEST_LABEL = 60
_ITEM_CHARS, _ITEM_DEPTH = 32_000, 32

_PICTURE = "<picture>"
# Also inside a text, such as a conversation that a table holds as JSON, which may escape slashes.
_PICTURE_BASE64 = re.compile(
    r"(?:data:(?:image|application/octet)[^,\s]{0,100};base64,|(?<![\w+/])(?:iVBORw0KGgo|\\?/9j\\?/|UklGR))"
    r"(?:[\w+/=%-]++|\\[/n])++",
    re.ASCII,
)


def preview(spec: ImageSpec, uploads: Uploads, count: int, has_header: bool = True) -> Preview:
    """Return the first `count` rows of the spec's first dataset, and what they seem to be."""
    source = find_source(spec.training_datasets()[0], uploads)
    collection = _images_in(source, spec)
    has_images = bool(collection and collection.images)
    if not (collection and collection.is_image_dataset()):
        return _preview_table(source, spec, uploads, count, has_header, has_images)

    # Its metadata.csv may have captions, or questions and answers. A model that sees can learn either.
    captions = Captions(collection, spec, RowStats())
    images = _preview_images(collection, captions, count)
    if captions.used and not any(name.lower().endswith((".txt", ".caption")) for name in captions.used):
        with suppress(DataError):
            table = _preview_table(source, spec, uploads, count, has_header, has_images)
            if table.picture_column is not None:
                if table.shape in (None, "text") and any(caption for _, caption in images.rows):
                    table.images, table.problem = images.images, images.problem
                return table
    return images


def _preview_table(
    source: Source, spec: ImageSpec, uploads: Uploads, count: int, has_header: bool, has_images: bool
) -> Preview:
    converter = RowConverter(spec, None, [], [])
    rows = source.rows(ReadOptions(RowStats(), converter.header_strength, not has_header, spec.encoding))
    first = take_first_rows(converter.flattened(rows))
    whole = [row.fields for row in first if isinstance(row.fields, dict)]
    valid = [{name: _without_picture_data(cell) for name, cell in fields.items()} for fields in whole]
    problem = next(
        (encodable(f"{r.place}: {r.fields}") for r in first if isinstance(r.fields, RowError)), None
    )
    if not valid:
        raise DataError(problem or f"{source.name} is empty: it has no rows. Check that it was saved whole.")

    names = list(dict.fromkeys(name for fields in valid for name in fields))[:_COLUMNS]
    of_pictures = _picture_columns(names, whole, has_images)
    in_conversations = [n for n in names if any(_has_picture_part(fields.get(n)) for fields in valid)]
    found = Preview(
        columns=[
            PreviewColumn(
                name=_reference(name, has_header),
                content="pictures" if name in of_pictures else _content([row.get(name) for row in valid]),
            )
            for name in names
        ],
        rows=[[_shown(fields.get(name)) for name in names] for fields in valid[:count]],
        items=[_item(fields) for fields in valid[:count]],
        has_more=len(valid) > count or next(rows, None) is not None,
        problem=problem,
        has_images=has_images,
        picture_column=next((_reference(n, has_header) for n in of_pictures + in_conversations), None),
    )
    if has_header:
        found.shape, found.parts = _shape_of(first, converter)
        flags = (str(column.name) for column in found.columns if column.content == "flags")
        found.feedback_column = next(filter(_names_feedback, flags), None)
        with suppress(InputError):
            (head,) = with_inferred_head(spec, spec.training_datasets()[0], uploads).heads
            found.label_column = head.column
    return found


def _images_in(source: Source, spec: ImageSpec) -> ImageCollection | None:
    with suppress(DataError):
        return ImageCollection(source, spec.encoding)
    return None


def _preview_images(collection: ImageCollection, captions: Captions, count: int) -> Preview:
    names = [name for name in collection.images if name not in collection.class_files]

    def caption(name: str) -> str:
        with suppress(RowError):  # a setting can still give it one
            return captions.of(name)
        return ""

    return Preview(
        columns=[PreviewColumn(name=name, content="text") for name in ("image", "caption")],
        rows=[[_shown(name), _shown(caption(name))] for name in names[:count]],
        has_more=len(names) > count,
        problem=encodable(captions.errors[0]) if captions.errors else None,
        images=len(names),
        has_images=True,
    )


def _picture_columns(names: Sequence[str], rows: Sequence[dict[str, Any]], has_images: bool) -> list[str]:
    """Return the columns that hold pictures, or else those that name files, if the images came too."""
    cells = {n: [row[n] for row in rows if n in row and has_picture_column({n: row[n]})] for n in names}
    embedded = [n for n in names if any(_PICTURE in _shown(_without_picture_data(c)) for c in cells[n])]
    named = [name for name in names if cells[name] and has_images]
    return embedded or [name for name in named if hint_of(name) is Hint.MEDIA] or named


def _without_picture_data(value: Any, depth: int = _ITEM_DEPTH) -> Any:
    if isinstance(value, bytes):
        return _PICTURE if is_picture(value) else value
    if isinstance(value, str):
        is_all_data = BASE64.match(value) and _PICTURE_BASE64.match(value) and " " not in value
        return _PICTURE if is_all_data else _PICTURE_BASE64.sub(_PICTURE, value)
    if depth and isinstance(value, dict):
        return {key: _without_picture_data(each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list):
        return [_without_picture_data(each, depth - 1) for each in value]
    return value


def _has_picture_part(cell: Any) -> bool:
    """Say whether a cell is a conversation with a picture among the parts of a message."""
    messages = parsed_if_possible(cell)
    for message in messages if isinstance(messages, list) else ():
        parts = message.get("content") or message.get("parts") if isinstance(message, dict) else None
        with suppress(RowError):
            if (
                isinstance(parts, list)
                and read_content(parts, "", UnusedFields([], "", frozenset())).pictures
            ):
                return True
    return False


def _shape_of(rows: Sequence[Row], converter: RowConverter) -> tuple[str | None, dict[str, str | int]]:
    with suppress(DataError):
        converter.find_usual_shape(rows)
    if not (match := converter.usual) or match.shape.name == "unsupported":
        return None, {}
    return match.shape.name, {part: _reference(name, True) for part, name in match.columns.items()}


def _reference(name: str, has_header: bool) -> str | int:
    return int(name) if not has_header and name.isdecimal() else encodable(name[:_NAME_CHARS])


def _content(cells: Sequence[Any]) -> Content:
    filled = [parsed_if_possible(cell) for cell in cells if not is_blank(cell)]
    if any(isinstance(cell, list | dict) for cell in filled):
        return "lists"
    if {as_flag(cell) for cell in filled} == {True, False}:
        return "flags"
    texts = [_shown(cell) for cell in filled]
    if texts and max(map(len, texts)) <= _LONGEST_LABEL and len(set(texts)) <= len(texts) / 2:
        return "labels"
    with suppress(ValueError):
        if list(map(float, texts)):
            return "numbers"
    return "text"


def _names_feedback(name: str) -> bool:
    return normalised(name) in LABEL_COLUMNS or hint_of(name) is Hint.GOOD_IF_TRUE


def _item(fields: dict[str, Any]) -> Any:
    with suppress(RecursionError):
        if len(json.dumps(item := _as_json(fields, _ITEM_DEPTH), ensure_ascii=False)) <= _ITEM_CHARS:
            return item
    return None


def _as_json(value: Any, depth: int) -> JsonValue:
    if not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {encodable(str(key)): _as_json(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_json(each, depth - 1) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return encodable(value)
    return value if value is None or isinstance(value, int) else _shown(value)


def _shown(cell: Any) -> str:
    if isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>")
    try:
        text = as_text(cell, "")
    except RowError:
        text = "<binary data>"
    return encodable(text if len(text) <= _CELL_CHARS else f"{text[: _CELL_CHARS - 1]}…")
