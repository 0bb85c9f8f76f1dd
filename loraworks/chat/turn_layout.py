"""The text that a chat template writes around an answer and around tool calls.

`ToolCallSyntax` reads calls, and accepts every spelling in a family. To make a model write one, we need the
one spelling that it was trained on. That is found by rendering turns that have marks for their parts.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from pydantic import JsonValue

from loraworks.data.readers.rows import RowError
from loraworks.data.records.calls import ToolCall
from loraworks.data.records.record import Message
from loraworks.data.rendering.renderer import Renderer
from loraworks.data.rendering.templates import ChatTemplate

NAME = "lwFunction"  # stands for a function's name in a `CallLayout`
TAG = re.compile(r"<[^<>]+>")
_OTHER_NAME, _ANSWER, _TEXT, _NUMBER = "lwOther", "lwAnswer", "lwText", 7001
_KEY, _LATER_KEY = "lwKeyA", "lwKeyB"
_PROPERTIES = {
    _KEY: {"type": "integer", "description": "a"},
    _LATER_KEY: {"type": "string", "description": "b"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "f", "parameters": _PARAMETERS}}
    for name in (NAME, _OTHER_NAME)
]
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}":\s*{_NUMBER}\s*\}}')


@dataclass(frozen=True)
class ArgumentLayout:
    """Arguments that are written one by one, as in XML or Python, and not as one JSON object.

    They read `first` key `before_value` value `after_value` `separator` key, and so on. A string has
    `before_string` and `after_string` instead.
    """

    none: str  # takes the place of all that if there are no arguments
    first: str
    separator: str
    before_value: str
    after_value: str
    before_string: str
    after_string: str


@dataclass(frozen=True)
class CallLayout:
    """A turn of tool calls, which reads `opening` arguments `between` arguments `closing`."""

    opening: str
    between: str | None  # None if a turn can have only one call
    closing: str
    arguments: ArgumentLayout | None  # None if they are one JSON object
    sorts_keys: bool
    trigger: str  # the part of `opening` by which the parser knows a call
    may_follow_text: bool

    @property
    def before_name(self) -> str:
        """The text from the trigger to the function's name."""
        return self.trigger + self.opening.partition(self.trigger)[2].partition(NAME)[0]

    def boundaries(self) -> list[str]:
        """Return the tags that start or end a call. If a string had one, the parser would stop there."""
        after_string = self.arguments.after_string if self.arguments else ""
        return [self.trigger, *(t for t in TAG.findall(after_string + self.closing) if t not in after_string)]


@dataclass(frozen=True)
class TurnLayout:
    before_answer: str
    calls: CallLayout | None  # None if the template writes calls that the parser cannot read
    examples: str  # all the turns that were rendered, and so all the markup
    has_headers: bool = False  # whether each part of a turn has a header, in which whitespace matters


def turn_layout(template: ChatTemplate, stop_tokens: Sequence[str]) -> TurnLayout:
    probe = _Probe(template, stop_tokens)
    before_answer = probe.turn({"content": _ANSWER}, _ANSWER).partition(_ANSWER)[0]
    try:
        calls = _call_layout(probe)
    except (RowError, ValueError):
        calls = None
    return TurnLayout(before_answer, calls, probe.rendered, bool(template.reasoning.after_close))


class _Probe:
    """Renders what a model generates for a turn, from the end of its reasoning to its stop token."""

    def __init__(self, template: ChatTemplate, stop_tokens: Sequence[str]) -> None:
        self.template, self._stop_tokens, self.rendered = template, stop_tokens, ""

    def turn(self, message: Message, mark: str) -> str:
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": ""} | message]
        tools = _TOOLS if "tool_calls" in message else None
        (turn,) = Renderer(self.template, "last_assistant").render(messages, tools)
        text, reasoning = turn.text[slice(*turn.spans[0])], self.template.reasoning
        self.rendered += text
        head, found, rest = text.partition(mark)
        if reasoning.close in head and head.lstrip().startswith((reasoning.open, reasoning.close)):
            head = head.rpartition(reasoning.close)[2].lstrip().removeprefix(reasoning.after_close)
        for token in self._stop_tokens:
            rest = rest.partition(token)[0]
        return head + found + rest

    def calls(self, *arguments: dict[str, JsonValue]) -> str:
        calls = [
            {"id": f"call1234{number}", "type": "function", "function": {"name": name, "arguments": each}}
            for number, (name, each) in enumerate(zip((NAME, _OTHER_NAME), arguments, strict=False))
        ]
        return self.turn({"tool_calls": calls}, NAME)

    def parsed(self, text: str) -> tuple[ToolCall, ...]:
        stream = self.template.response_format.stream([], _TOOLS)
        return (stream.feed(text) + stream.finish(stopped=True)).tool_calls


def _call_layout(probe: _Probe) -> CallLayout | None:
    arguments: dict[str, JsonValue] = {_KEY: _NUMBER}
    one = probe.calls(arguments)
    if probe.parsed(one) != (ToolCall(NAME, arguments),):
        return None
    if as_json := _JSON_ARGUMENTS.search(one):
        layout, written = None, as_json[0]
    else:
        layout = _argument_layout(probe, one)
        written = f"{layout.first}{_KEY}{layout.before_value}{_NUMBER}{layout.after_value}"
    opening, closing = one.split(written)
    try:
        two = probe.calls(arguments, arguments)
    except RowError:
        two = ""
    between = two.split(written)[1].replace(_OTHER_NAME, NAME) if len(probe.parsed(two)) == 2 else None
    pattern = re.compile(probe.template.response_format.tool_calls.open)
    trigger = found[0].rpartition(NAME)[2].strip() if (found := pattern.search(opening)) else opening
    may_follow_text = bool(pattern.search(f"Yes.\n{opening}"))
    unsorted = probe.calls({_LATER_KEY: _TEXT, _KEY: _NUMBER})
    sorts_keys = unsorted.index(_KEY) < unsorted.index(_LATER_KEY)
    return CallLayout(opening, between, closing, layout, sorts_keys, trigger, may_follow_text)


def _argument_layout(probe: _Probe, one_number: str) -> ArgumentLayout:
    def parts(text: str) -> list[str]:
        return re.split(f"{_KEY}|{_LATER_KEY}|{_NUMBER}|{_TEXT}", text.rpartition(NAME)[2])

    first, before_value, value_then_end = parts(one_number)
    _, _, value_then_key, before_string, string_then_end = parts(
        probe.calls({_KEY: _NUMBER, _LATER_KEY: _TEXT})
    )
    string_then_key = parts(probe.calls({_KEY: _TEXT, _LATER_KEY: _TEXT}))[2]
    after_value = commonprefix([value_then_key, value_then_end])  # noqa: RUF071
    closing = value_then_end.removeprefix(after_value)
    return ArgumentLayout(
        none=parts(probe.calls({}))[0].removesuffix(closing),
        first=first,
        separator=value_then_key.removeprefix(after_value),
        before_value=before_value,
        after_value=after_value,
        before_string=before_string,
        after_string=commonprefix([string_then_key, string_then_end]),  # noqa: RUF071
    )
