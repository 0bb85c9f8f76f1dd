"""The limits on a JSON schema that a user sends, in a grader or in a chat request."""

from typing import Annotated, Any

from pydantic import AfterValidator

from loraworks.spec.fields import RefersTo
from loraworks.system.sizes import KIB
from loraworks.system.strict_json import check_json_size

_MAX_BYTES, _MAX_NESTING = 128 * KIB, 64


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(_MAX_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"should be nested at most {_MAX_NESTING} deep")
    check_json_size(schema, _MAX_BYTES)
    return schema


BoundedSchema = Annotated[dict[str, Any], AfterValidator(_within_limits), RefersTo("json_schema")]
