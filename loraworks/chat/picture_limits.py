"""The limit on one request's pictures. Other requests wait while they are decoded."""

from collections.abc import Iterable
from contextlib import suppress

from loraworks.data.readers.pixels import check_header
from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import PictureFile
from loraworks.errors import InputError

MAX_PIXELS = 200_000_000


def check_pixels(pictures: Iterable[PictureFile], param: str) -> None:
    """Refuse too many pixels, from the files' headers alone."""
    pixels = 0
    for picture in pictures:
        with suppress(RowError):  # it is reported, with its place, when the picture is decoded
            width, height = check_header(picture.read())
            pixels += width * height
    if pixels > MAX_PIXELS:
        raise InputError(
            f"The pictures have {pixels:,} pixels in all, and the limit is {MAX_PIXELS:,}. Scale them down, "
            "or send fewer.",
            param,
        )
