"""JSON that every program can read."""

import json

from loraworks.system.sizes import format_size


def strict_json(value: object) -> bytes:
    """Return a value as JSON in UTF-8, or raise `ValueError` if JSON cannot express it.

    Python's own parser and writer also take NaN, infinity and half a surrogate pair.
    """
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def check_json_size(value: object, max_bytes: int) -> None:
    """Refuse a setting that is not strict JSON or is too large, with a `ValueError` that follows its name."""
    try:
        size = len(strict_json(value))
    except ValueError:
        raise ValueError("should be JSON, with only finite numbers and valid Unicode") from None
    if size > max_bytes:
        raise ValueError(f"should be at most {format_size(max_bytes)} of JSON")
