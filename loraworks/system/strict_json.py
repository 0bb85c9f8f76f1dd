"""JSON that every program can read."""

import json


def strict_json(value: object) -> bytes:
    """Return a value as JSON in UTF-8, or raise `ValueError` if JSON cannot express it.

    Python's own parser and writer also take NaN, infinity and half a surrogate pair.
    """
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
