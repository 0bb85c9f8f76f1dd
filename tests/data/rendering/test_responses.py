"""Generated text that is unusual or malformed. test_real_templates.py parses each template's own turns."""

import random

import pytest

from loraworks.data.records.calls import ToolCall
from loraworks.data.rendering.responses import Generation, Response
from loraworks.data.rendering.templates import ChatTemplate
from tests.support import trl_templates

CALL = '<tool_call>\n{"name": "book", "arguments": {"seats": 2}}\n</tool_call>'


def parse(text, template="qwen3", prompt="", stopped=True, tools=()):
    tokenizer = trl_templates.tokenizer(template)
    response_format = ChatTemplate(tokenizer, None).response_format
    prompt, ids = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt, text))
    return response_format.parse(prompt, Generation(ids, stopped), None if tools is None else list(tools))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, Response()),
        (" nine \n", {}, Response(answer=" nine \n")),
        ("Write <think>a</think> first.", {}, Response(answer="Write <think>a</think> first.")),
        ("<think>a</think>b</think>c", {}, Response("a", "b</think>c")),
        ("<think>\nnine", {"stopped": False}, Response("nine", "")),
        ("nine", {"prompt": "<think>\n"}, Response("nine", "nine")),
        ("a\n</think>\n\nnine", {"prompt": "<think>\n"}, Response("a", "nine")),
        ("nine", {"prompt": "<think>\n\n</think>\n\n"}, Response(answer="nine")),
        ("<|channel|>final<|message|>nine", {"template": "gptoss"}, Response(answer="nine")),
        (f"Yes.\n{CALL}", {}, Response("", "Yes.", (ToolCall("book", {"seats": 2}),))),
        (CALL, {"tools": None}, Response(answer=CALL)),
        (CALL[:30], {"stopped": False}, Response(answer=CALL[:30])),
    ],
)
def test_text_is_split(text, options, expected):
    assert parse(text, **options) == expected


@pytest.mark.parametrize(
    "body",
    ["", "{", "[1]", "1", '{"name": "a"}', '{"name": 1, "arguments": {}}', "[" * 5000]
    + [f'{{"name": "a", "arguments": {{"b": {value}}}}}' for value in ("NaN", '"\\ud800"')],
)
def test_a_malformed_call_stays_in_the_answer(body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse(text) == Response(answer=text)


@pytest.mark.parametrize(
    "template",
    ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v9", "glm4_7", "lfm2_2_5_v3", "llama3_2", "olmo3_instruct"],
)
def test_any_mix_of_markup_parses_the_same_whole_and_streamed(template):
    tokenizer, rng = trl_templates.tokenizer(template), random.Random(0)
    response_format = ChatTemplate(tokenizer, None).response_format
    words = [
        *tokenizer.get_added_vocab(),
        "<tool_call>",
        "</tool_call>",
        "<function_calls>",
        "</function_calls>",
    ]
    words += [
        "<function=f>",
        "</function>",
        "call:f",
        " to=functions.f",
        "final",
        "analysis",
        "thought",
        "[f(a=1)]",
    ]
    words += ['{"name": "f", "parameters": {}}', "<think>", "</think>", *'{}[]" \n1a']
    for _ in range(60):
        pieces = rng.choices(words, k=rng.randint(1, 8))
        stream, whole = response_format.stream([], []), response_format.stream([], [])
        streamed = sum(map(stream.feed, pieces), Response()) + stream.finish(stopped=True)
        assert streamed == whole.feed("".join(pieces)) + whole.finish(stopped=True), pieces
