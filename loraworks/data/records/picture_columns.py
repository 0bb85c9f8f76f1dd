"""Finding the columns that hold a row's pictures."""

import re
from typing import Any

from loraworks.data import limits
from loraworks.data.records.content_parts import picture_in
from loraworks.data.records.field_names import Hint, hint_of
from loraworks.data.records.pictures import BASE64
from loraworks.data.records.unused_fields import UnusedField
from loraworks.data.records.values import parsed_if_possible
from loraworks.system.picture_data import is_picture

_OTHER_MEDIA = re.compile("video|audio|wav", re.IGNORECASE)
_SOURCE = re.compile("(name|url|uri)s?$", re.IGNORECASE)


def pictures_in_cell(cell: Any) -> list[Any]:
    cell = parsed_if_possible(cell)
    found = map(picture_in, cell if isinstance(cell, list) else [cell])
    return [each for each in found if each is not None]


def _is_embedded(picture: Any) -> bool:
    return is_picture(picture) if isinstance(picture, bytes) else bool(BASE64.match(str(picture)))


def holds_pictures(cell: Any) -> bool:
    """Say whether a cell has pictures or their files' names, whatever its column is called."""
    first = next(iter(pictures_in_cell(cell)), None)
    is_file = isinstance(first, str) and first.lower().endswith(limits.PICTURE_SUFFIXES)
    return is_file or _is_embedded(first)


def _rank(column: str, cell: Any) -> int | None:
    """Say how sure it is that a cell holds a row's pictures, from 0 for the surest, or return None."""
    hint = hint_of(column)
    if hint not in (Hint.MEDIA, Hint.NONE, Hint.FILE) or _OTHER_MEDIA.search(column):
        return None
    if not (found := pictures_in_cell(cell)) or not isinstance(first := found[0], str | bytes):
        return None
    if _is_embedded(first) and (hint is Hint.MEDIA or isinstance(first, bytes) or first[:5] == "data:"):
        return 0
    if hint is Hint.MEDIA:
        return 2 if _SOURCE.search(column) else 1
    is_file = isinstance(first, str) and first.lower().endswith(limits.PICTURE_SUFFIXES)
    return 3 if is_file and (" " not in first or hint is Hint.FILE) else None


def has_picture_column(fields: dict[str, Any]) -> bool:
    return any(_rank(column, cell) is not None for column, cell in fields.items())


def take_pictures(unused: list[UnusedField]) -> dict[str, list[Any]]:
    """Remove the columns of pictures from a row's unused fields, and return the pictures of each.

    Beside those, a file's name or address only says where a picture came from. A numbered column is another
    picture, so it is left to be asked about.
    """
    ranks = {n: _rank(each.path, each.value) for n, each in enumerate(unused) if each.level == "column"}
    best = min((rank for rank in ranks.values() if rank is not None), default=None)
    if best is None:
        return {}
    found = {unused[n].path: pictures_in_cell(unused[n].value) for n in ranks if ranks[n] == best}
    for n, rank in ranks.items():
        is_source = rank is not None and hint_of(unused[n].path) is not Hint.NONE
        if is_source and rank and not re.search(r"\d", unused[n].path):
            unused[n] = unused[n]._replace(value=None)
    unused[:] = [each for n, each in enumerate(unused) if ranks.get(n) != best]
    return found
