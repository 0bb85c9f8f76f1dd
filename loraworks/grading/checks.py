"""The graders that pass or fail an answer: a string, a pattern, a number and tool calls."""

import re
from collections import deque
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.calls import ToolCall, same_calls, same_names
from loraworks.data.records.values import as_json
from loraworks.grading.samples import Grade
from loraworks.spec.graders import NumberGrader, PatternGrader, StringCheckGrader, ToolCallGrader

_DIGITS = r"(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
# A minus is a sign only where it cannot be a hyphen or a subtraction, as it is in 10-3.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212][$€£]?)?(?P<value>(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)"
    r"(?:/(?P<divisor>0*+[1-9]\d*+(?:\.\d++)?))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]++)\}\{([\d.]++)\}")
_DIGIT = re.compile(r"\d")
_MAX_NUMBER_CHARS = 10_000


def quoted(text: object) -> str:
    return f'"{text}"' if len(str(text)) <= 80 else f'"{str(text)[:80]}…"'


def check_string(grader: StringCheckGrader, text: str, reference: str) -> Grade:
    if grader.operation in ("eq", "ne"):
        found, relation = text == reference, ("does not equal", "equals")
    else:
        found = reference.casefold() in text.casefold() if grader.operation == "ilike" else reference in text
        relation = "does not contain", "contains"
    passed = found != (grader.operation == "ne")
    return Grade(float(passed), reason=f"{quoted(text)} {relation[found]} {quoted(reference)}.")


def check_pattern(grader: PatternGrader, text: str, reference: str | None = None) -> Grade:
    pattern = re.compile(grader.pattern)
    if not (last := deque(pattern.finditer(text), maxlen=1)):
        return Grade(0.0, reason="The pattern does not match.")
    found = (last[0][min(1, pattern.groups)] or "").strip()
    if reference is None or found == reference.strip():
        return Grade(1.0, reason=f"The pattern finds {quoted(found)}.")
    return Grade(0.0, reason=f"The pattern finds {quoted(found)}, and the reference is {quoted(reference)}.")


def _last_number(text: str) -> Decimal | None:
    """Return the last number in a text, written as in 1,234.5, -.5, 2e-3, 3/4 or LaTeX's fraction."""
    if not (last_digit := _DIGIT.search(text[::-1])):
        return None
    # Finding every number of a huge text would hold the GIL for seconds, so only the end is searched.
    end = len(text) - last_digit.start() + 1  # with a fraction's closing brace
    text = text[max(0, end - 2 * _MAX_NUMBER_CHARS) : end]
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ","))
    for last in deque(_NUMBER.finditer(text), maxlen=1):
        if len(last[0]) > _MAX_NUMBER_CHARS:  # its start may have been cut off
            return None
        value = Decimal(("-" if last["sign"] else "") + last["value"].replace(",", ""))
        return value / Decimal(last["divisor"]) if last["divisor"] else value
    return None


def expected_number(reference: str) -> Decimal:
    if (number := _last_number(reference)) is None:
        raise RowError(f"the grader's reference is {quoted(reference)}, which has no number.")
    return number


def check_number(grader: NumberGrader, text: str, reference: str) -> Grade:
    expected = expected_number(reference)
    if (given := _last_number(text)) is None:
        return Grade(0.0, reason="The answer has no number.")
    tolerance = max(Decimal(str(grader.tolerance)), Decimal(str(grader.relative_tolerance)) * abs(expected))
    reason = f"The last number is {quoted(given)}, and the reference is {quoted(expected)}."
    return Grade(float(abs(given - expected) <= tolerance), reason=reason)


def read_calls(value: Any, what: str) -> tuple[ToolCall, ...]:
    """Read a call, a list of calls or an assistant message. A call may be flat, or in OpenAI's shape."""
    value = as_json(value, what)
    if isinstance(value, dict):
        value = (value.get("tool_calls") or []) if value.keys() & {"role", "tool_calls"} else [value]
    calls = []
    for call in value if isinstance(value, list) else [None]:
        function = call.get("function", call) if isinstance(call, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not (function and isinstance(name, str)):
            raise RowError(f'{what} should be a tool call with a "name" and "arguments", or a list of them.')
        arguments = as_json(function.get("arguments", function.get("parameters")), what) or {}
        if not isinstance(arguments, dict):
            raise RowError(f"{what} should have each call's arguments as a JSON object.")
        calls.append(ToolCall(name, arguments))
    return tuple(calls)


def expected_calls(reference: str) -> tuple[ToolCall, ...]:
    return read_calls(reference, "the grader's reference")


def check_calls(grader: ToolCallGrader, calls: Sequence[ToolCall], reference: str) -> Grade:
    if not same_names(calls, expected := expected_calls(reference)):
        given, wanted = (", ".join(call.name for call in each) or "nothing" for each in (calls, expected))
        return Grade(0.0, reason=f"The answer calls {given[:200]}, and the reference calls {wanted[:200]}.")
    if grader.compare == "calls" and not same_calls(calls, expected):
        return Grade(0.0, reason="The answer calls the right functions with other arguments.")
    return Grade(1.0, reason="The answer makes the expected calls.")
