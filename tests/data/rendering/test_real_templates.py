"""Every chat template that TRL ships, against the prompts of transformers' own `apply_chat_template`."""

import re
from functools import partial
from itertools import groupby

import pytest

from loraworks import Spec
from loraworks.data.prepare import prepare
from loraworks.data.records.calls import ToolCall
from loraworks.data.rendering.responses import Generation, Response
from loraworks.data.report import data_report
from loraworks.hub.vocabulary import Vocabulary
from tests.support import tiny, trl_templates

# `make test` runs one template of each syntax, and `make examples` runs the rest.
QUICK = {
    *(
        "deepseek_r1_distill",
        "deepseekv4_1_flash",
        "gemma4_v9",
        "glm4_7",
        "gptoss",
        "lfm2_2_5_v3",
        "llama3_2",
    ),
    *("nemotron_3_nano", "olmo3_instruct", "olmo3_think", "qwen3", "qwen3_5_nothink", "qwen3_5_think"),
    "smolvlm",
}
# These are processors' templates, which render only contents that are lists of parts.
ONLY_PARTS = r"(idefics[23]|llava_next|smolvlm)(_training)?"
ONE_CALL_A_TURN = r"gptoss.*|llama3_[12](_training)?"
# These write quotes unescaped or lists in Python's syntax, so only simpler arguments can be read back.
AMBIGUOUS_ARGUMENTS = r"lfm2_2_5(_v2|_vl_v2)?|qwen3_coder_v2.*"

ARGUMENTS = {"port": 'the "north"\npier é', "seats": 2, "stops": ["isle", "bay"], "open": True}
TYPES = {"port": "string", "seats": "integer", "stops": "array", "open": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind} for key, kind in TYPES.items()},
    "required": [],
}
TOOL = {"type": "function", "function": {"name": "book", "description": "Book.", "parameters": SCHEMA}}
UNDESCRIBED = {"type": "function", "function": {"name": "book", "parameters": SCHEMA}}


def user(text):
    return {"role": "user", "content": text}


def answer(text, reasoning=None, calls=()):
    message = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
    listed = [
        {"id": f"call1234{n}", "type": "function", "function": {"name": "book", "arguments": arguments}}
        for n, arguments in enumerate(calls)
    ]
    return message | ({"tool_calls": listed} if calls else {})


def reply(number=0):
    return {"role": "tool", "name": "book", "tool_call_id": f"call1234{number}", "content": "booked"}


SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = {
    "one turn": ([user("When?"), answer("At nine.")], None),
    "several turns": ([SYSTEM, user("When?"), answer("At nine."), user("Where?"), answer("Pier 2.")], None),
    "reasoning": ([user("When?"), answer("At nine.", "It sails hourly.")], None),
    "reasoning that the answer repeats": ([user("When?"), answer("At nine.", "nine")], None),
    "several turns of reasoning": (
        [
            user("When?"),
            answer("At nine.", "It sails hourly."),
            user("Where?"),
            answer("Pier 2.", "The map."),
        ],
        None,
    ),
    "tools": ([user("Book it."), answer("", calls=[ARGUMENTS]), reply(), answer("Done.")], [TOOL]),
    "tools and reasoning": (
        [
            user("Book it."),
            answer("", "Two seats.", [{"port": "isle", "seats": 2}]),
            reply(),
            answer("Done.", "It worked."),
        ],
        [TOOL],
    ),
    "a tool with no description": ([user("Book it."), answer("", calls=[{"seats": 1}])], [UNDESCRIBED]),
    "two calls": ([user("Book both."), answer("", calls=[{"seats": 1}, {"seats": 3}])], [TOOL]),
}


def trained_turns(data, row):
    """Yield the ids before each trained span of a row, and the span's own ids."""
    for number in (data.column("row") == row).nonzero()[0]:
        example, position = data.example(number), 0
        for is_trained, run in groupby(example.labels != -100):
            end = position + len(list(run))
            if is_trained:
                yield example.ids[:position].tolist(), example.ids[position:end].tolist()
            position = end


def check_round_trip(data, prompt, completion, message, tools):
    expected = Response(
        message.get("reasoning_content", ""),
        message["content"],
        tuple(ToolCall(**call["function"]) for call in message.get("tool_calls", ())),
    )
    response_format = data.template.response_format
    assert completion[-1] in data.vocabulary.tokenizer.added_tokens_decoder
    # The token that ends a tool call is a stop token in some families, and not in others.
    for generated in (completion[:-1], completion[:-1] if completion[-1] in data.stop_ids else completion):
        whole = response_format.parse(prompt, Generation(generated, stopped=True), tools)
        assert Response(whole.reasoning, whole.answer.strip(), whole.tool_calls) == expected

    stream, streamed = response_format.stream(prompt, tools), Response()
    for text in response_format.decode(generated).replace("<", "\0<").replace(" ", "\0 ").split("\0"):
        streamed += stream.feed(text)
    assert streamed + stream.finish(stopped=True) == whole


def switches(name):
    """The template's default, and both positions of its switch for thinking if it has one."""
    switch = re.search(r"\benable_thinking\b|(?<=if )thinking(?= is defined)", trl_templates.source(name))
    return [{}, *({switch[0]: value} for value in (True, False) if switch)]


CASES = [
    pytest.param(
        name, kwargs, id=f"{name}{kwargs or ''}", marks=[] if name in QUICK else pytest.mark.examples
    )
    for name in trl_templates.NAMES
    for kwargs in switches(name)
    if not (kwargs and name.endswith("_training"))
]


def prepared(name, rows, folder, **settings):
    tokenizer = trl_templates.tokenizer(name)
    path = tiny.write_jsonl(folder / "rows.jsonl", rows)
    spec = Spec.parse({"base_model": "m", "dataset_path": path, "eval_fraction": 0} | settings)
    vocabulary = Vocabulary(tokenizer, tiny.config("llama"), len(tokenizer), 8192, frozenset())
    return prepare(spec, vocabulary, {}, folder / "cache")


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_each_trained_turn_follows_its_inference_prompt_and_parses_back(name, kwargs, tmp_path):
    conversations = dict(CONVERSATIONS)
    if re.fullmatch(ONE_CALL_A_TURN, name):
        del conversations["two calls"]
    if re.fullmatch(AMBIGUOUS_ARGUMENTS, name):
        del conversations["tools"]
    rows = [{"messages": messages, "tools": tools} for messages, tools in conversations.values()]
    data = prepared(name, rows, tmp_path, chat_template_kwargs=kwargs)
    tokenizer, exported = data.vocabulary.tokenizer, data.template.source(data.fallbacks_used)
    notes, differing = " ".join(data_report(data)["notes"]), []

    # The exported template is given no kwargs, as a server would use it. Without fallbacks it is the model's.
    ask = partial(tokenizer.apply_chat_template, add_generation_prompt=True)
    question = [{"type": "text", "text": "When?"}] if re.fullmatch(ONLY_PARTS, name) else "When?"
    assert ask([user("When?")], chat_template=exported) == ask([user(question)], **kwargs)
    for row, (messages, tools) in enumerate(conversations.values()):
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, (context, completion) in zip(answers, trained_turns(data, row), strict=True):
            prompt = tokenizer.apply_chat_template(
                messages[:index], tools, chat_template=exported, add_generation_prompt=True
            )["input_ids"]
            if context != prompt:
                # The one difference allowed is a turn with reasoning after a prompt that turns reasoning off.
                assert "reasoning_content" in messages[index], tokenizer.decode([*context, *completion])
                assert prompt[: len(context)] == context
                differing.append(tokenizer.decode(prompt[len(context) :]))
            check_round_trip(data, context, completion, messages[index], tools)

    assert ("inference prompt" in notes) == bool(differing)
    if differing:
        (text,) = set(differing)
        assert True not in kwargs.values()
        assert f"{len(differing)} trained turn(s) have reasoning, but the inference prompt ends in " in notes
        assert '"{}"'.format(text.replace("\n", r"\n")) in notes


def test_a_processors_template_still_renders_images_once_it_is_exported(tmp_path):
    data = prepared("smolvlm", [tiny.chat("When?", "At nine.")], tmp_path)
    render = partial(data.vocabulary.tokenizer.apply_chat_template, tokenize=False)
    messages = [user([{"type": "image"}, {"type": "text", "text": "When?"}])]
    assert "<image>When?" in render(messages)
    assert render(messages, chat_template=data.template.source(data.fallbacks_used)) == render(messages)
