"""Recognising a picture file's bytes, and writing them as a data URL."""

import base64
import re
from typing import Any

_SIGNATURE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)", re.DOTALL)


def is_picture(content: bytes) -> bool:
    """Say whether these bytes start as a PNG, JPEG or WebP file does."""
    return bool(_SIGNATURE.match(content))


def data_url(content: bytes) -> str:
    """Return a file as a data URL. If it is not a picture, whatever decodes it will say so."""
    kind = found.lastgroup if (found := _SIGNATURE.match(content)) else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def image_part(content: bytes) -> dict[str, Any]:
    """Return a file as a part of a message's content, in OpenAI's format."""
    return {"type": "image_url", "image_url": {"url": data_url(content)}}
