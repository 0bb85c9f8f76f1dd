"""Splitting generated text into reasoning, answer and tool calls, for evaluations, samples and chat.

The matching is done by transformers' streaming `ResponseParser`. It needs a description of the model's
markup, which few tokenizers have, so this module builds one from the syntaxes of the chat template.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from loraworks.data.records.calls import ToolCall
from loraworks.data.records.record import Tools
from loraworks.data.rendering.reasoning import THINK, ReasoningSyntax
from loraworks.data.rendering.tool_calls import ToolCallSyntax, tool_call_syntax
from loraworks.system.strict_json import strict_json

_PREFILL_TOKENS = 48  # enough of a prompt's end to hold its reasoning tags, even at one byte a token


@dataclass(frozen=True)
class Response:
    """What a model generated in one turn, or the next part of that while it is streamed."""

    reasoning: str = ""
    answer: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __add__(self, more: "Response") -> "Response":
        return Response(
            self.reasoning + more.reasoning, self.answer + more.answer, self.tool_calls + more.tool_calls
        )

    def as_text(self) -> str:
        """Return the answer, followed by a line for each tool call."""
        calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in self.tool_calls)
        return "\n".join([self.answer.strip(), *calls]).strip()


@dataclass(frozen=True)
class Generation:
    """The tokens that a model generated, without the stop token."""

    ids: list[int]
    stopped: bool  # false if the limit on new tokens cut it short


class ResponseFormat:
    """The markup in one model's turns."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        reasoning: ReasoningSyntax = THINK,
        tool_calls: ToolCallSyntax | None = None,
    ) -> None:
        self._tokenizer, self.reasoning = tokenizer, reasoning
        self.tool_calls = tool_calls or tool_call_syntax("")
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids` with its special tokens, which are part of the markup."""
        text = [token for token in ids if token >= 0]  # the others are a picture's
        return self._tokenizer.decode(text, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)

    def prefill(self, prompt: Sequence[int]) -> str:
        """Return the reasoning tags that a prompt ends with."""
        return self.reasoning.prefill(self.decode(prompt[-_PREFILL_TOKENS:]))

    def stream(
        self, prompt: Sequence[int], tools: Tools = None, only_given_tools: bool = False
    ) -> "ResponseStream":
        """Start to parse what follows `prompt`.

        If `tools` is None, tool calls stay in the answer as text. With `only_given_tools`, so does a call of
        a function that is not among them.
        """
        return ResponseStream(self, self.prefill(prompt), tools, only_given_tools)

    def parse(self, prompt: Sequence[int], generation: Generation, tools: Tools = None) -> Response:
        stream = self.stream(prompt, tools)
        return stream.feed(self.decode(generation.ids)) + stream.finish(generation.stopped)


class ResponseStream:
    """Parses one turn as it is generated. The parts that it returns add up to the whole response."""

    def __init__(
        self, response_format: ResponseFormat, prefill: str, tools: Tools, only_given_tools: bool
    ) -> None:
        self._format, self._tools = response_format, tools
        self._names = {tool["function"]["name"] for tool in tools or ()} if only_given_tools else None
        opened = prefill.rstrip().endswith(response_format.reasoning.open)
        template = _response_template(response_format, with_calls=tools is not None)
        self._parser = ResponseParser(template, prefix=prefill if opened else "")
        self._after_markup = bool(prefill)  # whitespace that follows markup belongs to the markup
        self._unclosed_reasoning = ""

    def feed(self, text: str) -> Response:
        """Take the next generated text. Whatever may turn out to be markup is held back."""
        return sum(map(self._read, self._parser.feed(text)), Response())

    def finish(self, stopped: bool) -> Response:
        """Return what was held back.

        A model that stops by itself without closing its reasoning has answered there, so that text is the
        answer too.
        """
        rest = sum(map(self._read, self._parser.finalize()[1]), Response())
        return rest + Response(answer=self._unclosed_reasoning if stopped else "")

    def _read(self, event: Mapping[str, Any]) -> Response:
        kind, field = event["type"], event["field"]
        if field != "answer" and kind != "region_chunk":
            self._after_markup = True
        if field == "calls":
            return self._read_calls(event["value"]) if kind == "region_close" else Response()
        if field == "reasoning" and kind == "region_close" and event["value"]:
            self._unclosed_reasoning = ""
        if kind != "region_chunk":
            return Response()
        text = self._format.without_special_tokens(event["text"])
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        if field == "answer":
            return Response(answer=text)
        self._unclosed_reasoning += text
        return Response(reasoning=text)

    def _read_calls(self, parts: list[str]) -> Response:
        """Read a block of tool calls. One that does not parse becomes part of the answer."""
        block = "".join(parts)
        calls = self._format.tool_calls.read(block.strip(), self._tools)
        if calls and all(map(self._is_valid, calls)):
            return Response(tool_calls=tuple(calls))
        self._after_markup = False
        return Response(answer=self._format.without_special_tokens(block))

    def _is_valid(self, call: ToolCall) -> bool:
        try:
            strict_json(call.arguments)
        except ValueError:
            return False
        return self._names is None or call.name in self._names


def _response_template(response_format: ResponseFormat, with_calls: bool) -> dict[str, object]:
    """Describe the markup to transformers' parser.

    <think> is ordinary text, so it opens reasoning only at the start of a turn, and an answer may mention it.
    The group `closed` holds a part's closing tag, and stays empty if the text ends first.
    """
    reasoning, calls = response_format.reasoning, response_format.tool_calls
    opening, closing = re.escape(reasoning.open), re.escape(reasoning.close)
    start = r"\A" if reasoning == THINK else ""
    fields: dict[str, object] = {
        "reasoning": {
            "open_pattern": rf"{start}\s*{opening}(?P<closed>)",
            "close_pattern": rf"\s*(?P<closed>{closing})",
            "transform": "{closed}",
        },
        "answer": {"close_pattern": "|".join(filter(None, [rf"\A\s*{closing}\s*", reasoning.headers]))},
    }
    if with_calls:
        fields["calls"] = {
            "open_pattern": rf"(?P<opening>\s*(?:{calls.open}))(?P<closed>)",
            "close_pattern": rf"(?P<closed>{calls.close})",
            "content_args": {"strip": False},
            "transform": ["{opening}", "{content}", "{closed}"],
        }
    return {"start_anchor_pattern": r"\A", "fields": fields}
