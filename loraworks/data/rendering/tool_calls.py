"""How each family of chat templates writes tool calls, and reading those calls back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from transformers.utils.chat_parsing import parse_response

from loraworks.data.records.calls import ToolCall
from loraworks.data.records.record import Tools


@dataclass(frozen=True)
class ToolCallSyntax:
    """The markup of tool calls. `open` and `close` are regular expressions for the ends of a block."""

    open: str
    close: str
    call: Mapping[str, object]  # how to read a block's calls, as a field of transformers' response templates
    normalize: Callable[[str], str] = str

    def read(self, block: str, tools: Tools) -> list[ToolCall]:
        """Return the calls in one block, or none if it is malformed.

        Where the syntax does not show an argument's type, the type comes from the tool's schema.
        """
        template = {"start_anchor_pattern": r"\A", "fields": {"calls": self.call}}
        try:
            parsed = parse_response(self.normalize(block), template, prefix="", tools=tools)
        except (ValueError, KeyError, TypeError, RecursionError):
            return []
        calls = [ToolCall(**call["function"]) for call in parsed.get("calls", ())]
        valid = all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls)
        return calls if valid else []


def _call(start: str, end: str, content: str, name: str, arguments: str, **args: object) -> dict[str, object]:
    return {
        "open_pattern": start,
        "close_pattern": end,
        "content": content,
        "content_args": args,
        "repeats": True,
        "transform": {"function": {"name": name, "arguments": arguments}},
    }


def _json_object(start: str, end: str, arguments_key: str) -> dict[str, object]:
    """Describe a call that is one JSON object, with the name and the arguments in it."""
    return _call(start, end, "json", "{content.name}", f"{{content.{arguments_key}}}")


def _named(start: str, end: str, content: str, **args: object) -> dict[str, object]:
    """Describe a call whose name is the group `name` of `start`, and whose body is the arguments."""
    return _call(start, end, content, "{name}", "{content}", **args)


def _python_list(start: str, end: str) -> dict[str, object]:
    each = {"repeats": False, "transform_each": True}
    return _call(start, end, "python-call-list", "{name}", "{arguments}") | each


# Qwen 2.5 and 3 use this, and so does the fallback for templates that have no tools.
_JSON_IN_TAGS = ToolCallSyntax(
    "<tool_call>", "</tool_call>", _json_object("<tool_call>", r"</tool_call>\Z", "arguments")
)

# Each key is a text that only that family's rendered calls contain.
_SYNTAXES = {
    "<function=": ToolCallSyntax(  # Qwen3-Coder, Qwen3.5 and Nemotron 3
        "<tool_call>",
        "</tool_call>",
        _named(
            r"<function=(?P<name>[^>]+)>",
            "</function>",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    "<arg_key>": ToolCallSyntax(  # GLM and Laguna
        "<tool_call>",
        "</tool_call>",
        _named(
            r"<tool_call>\s*(?P<name>[^\s<]+)",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    "to=functions.": ToolCallSyntax(  # gpt-oss, which names the function before or after the channel
        r"(?:<\|channel\|>\w+ )?to=functions\.",
        r"<\|call\|>",
        _named(r"to=functions\.(?P<name>[^\s<]+).*?<\|message\|>", r"<\|call\|>", "json"),
    ),
    "<|tool_call>": ToolCallSyntax(  # Gemma 4
        r"<\|tool_call>",
        r"<tool_call\|>",
        _named(
            r"call:(?P<name>[^{]+)",
            r"<tool_call\|>",
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
    ),
    "[ARGS]": ToolCallSyntax(  # Mistral
        r"\[TOOL_CALLS\]",
        "</s>",
        _named(r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>", "json"),
    ),
    "<|tool_call_start|>": ToolCallSyntax(  # LFM2
        r"<\|tool_call_start\|>",
        r"<\|tool_call_end\|>",
        _python_list(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"),
    ),
    "<atem:invoke": ToolCallSyntax(  # Muse
        "<atem:function_calls>",
        "</atem:function_calls>",
        _named(
            r'<atem:invoke name="(?P<name>[^"]+)">',
            "</atem:invoke>",
            "xml-inline",
            tag_pattern=r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
    ),
    "<function_calls>": ToolCallSyntax(  # OLMo 3, which writes a Python call on each line
        "<function_calls>",
        "</function_calls>",
        _python_list(r"\A(?=\[)", r"\Z"),
        lambda block: "[{}]".format(
            block.partition(">")[2].removesuffix("</function_calls>").strip().replace(")\n", "),")
        ),
    ),
    "DSML": ToolCallSyntax(  # DeepSeek V4
        r"<\WDSML\W ?\w*calls>",
        r"</\WDSML\W ?\w*calls>",
        _named(
            r'<\WDSML\W ?invoke name="(?P<name>[^"]+)">',
            r"</\WDSML\W ?invoke>",
            "xml-inline",
            tag_pattern=r'parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</\WDSML',
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
    ),
    "<|content_invoke_tool_json|>": ToolCallSyntax(  # Inkling
        r"(?:\A|<\|message_model\|>)[\w.-]*<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>",
        _json_object(r"<\|content_invoke_tool_json\|>", r"<\|end_message\|>", "args"),
    ),
    '", "parameters": {"': ToolCallSyntax(  # Llama 3, whose whole turn is one call
        r'(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>)?\{\s*"(?:name|type)"',
        r"<\|eo[mt]_id\|>",
        _json_object(r"\A\s*(?:<\|python_tag\|>)?(?=\{)", r"<\|eo[mt]_id\|>", "parameters"),
    ),
}


def tool_call_syntax(example: str) -> ToolCallSyntax:
    """Return the syntax of the template that rendered `example`, a turn with a tool call in it."""
    return next((syntax for mark, syntax in _SYNTAXES.items() if mark in example), _JSON_IN_TAGS)
