"""Tool calls, and comparing a model's with a row's. A turn's calls are parallel, so they have no order."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pydantic import JsonValue


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, JsonValue]


def same_names(given: Sequence[ToolCall], expected: Sequence[ToolCall]) -> bool:
    return Counter(call.name for call in given) == Counter(call.name for call in expected)


def same_calls(given: Sequence[ToolCall], expected: Sequence[ToolCall]) -> bool:
    ours, theirs = (Counter((c.name, _comparable(c.arguments)) for c in calls) for calls in (given, expected))
    return ours == theirs


def _comparable(value: JsonValue) -> Hashable:
    """Return what is equal for equal JSON: 1 is 1.0 but not true, and an object's keys have no order."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *map(_comparable, value)
    return isinstance(value, bool), value
