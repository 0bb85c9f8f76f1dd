"""Tools and JSON through real clients and a real service, on a model that has learnt four rows by heart."""

import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest

import loraworks
from loraworks.errors import InputError
from tests.chat.stock import user
from tests.support import templates, thinking, tiny
from tests.support.service import Service

pytestmark = pytest.mark.serving

SEATS = {"type": "object", "properties": {"seats": {"enum": [1, 2, 3]}}, "required": ["seats"]}
BOOK = {"name": "book", "description": "Book.", "parameters": SEATS}
# The keys of the second are not in the order of the API's schema, and the prompt must keep theirs.
TOOLS = [{"type": "function", "function": BOOK}, {"function": {"name": "wait"}, "type": "function"}]
ONE, TWO, BROKEN = "Book.", "Two trips, please!", "zzzz zzzz zzzz zzzz"
BOOKED, MALFORMED = ["book", {"seats": 2}], '<tool_call>\n{"name": book}\n</tool_call>'


def calling(*seats):
    functions = [{"name": "book", "arguments": json.dumps({"seats": count})} for count in seats]
    calls = [{"id": f"c{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "tool_calls": calls}


def row(question, *turns):
    return {"messages": [*user(question), *turns], "tools": TOOLS}


def said(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, reply = (
        tmp_path_factory.mktemp("tools"),
        {"role": "tool", "tool_call_id": "c0", "content": "booked"},
    )
    rows = [row(ONE, calling(2), reply, said("Done.")), row(TWO, calling(1, 3)), row(BROKEN, said(MALFORMED))]
    exam = [row(ONE, calling(2)), row(ONE, calling(3)), row(TWO, calling(3, 1)), row(BROKEN, calling(2))]
    job = thinking.job(folder, "olmo3_instruct", rows) | {"max_steps": 150, "sample_prompts": [ONE]}
    job["chat_template"] = templates.CHATML  # which has no place for tools
    job["evaluations"] = [{"kind": "tool_call", "path": tiny.write_jsonl(folder / "exam.jsonl", exam)}]
    with Service(tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp()) as service:
        client = loraworks.Client(service.url)
        report = client.wait(model := client.start(client.create(job)).id)
        official = openai.OpenAI(base_url=f"{service.url}/v1", api_key="a", _strict_response_validation=True)
        yield SimpleNamespace(**locals())


def ask(served, question, *more, **options):
    request = {"model": served.model, "messages": [*user(question), *more], "tools": TOOLS, "temperature": 0}
    return served.official.chat.completions.create(**request | {"max_tokens": 200} | options)


def calls_in(choice):
    return [[c.function.name, json.loads(c.function.arguments)] for c in choice.message.tool_calls or ()]


def test_a_call_is_parsed_and_its_reply_is_answered(served):
    harmless = {"user": "u", "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    first = ask(served, ONE, **harmless)
    (choice,) = first.choices
    assert (calls_in(choice), choice.message.content, choice.finish_reason) == ([BOOKED], None, "tool_calls")
    reply = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "booked"}
    (last,) = ask(served, ONE, choice.message, reply).choices
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("Done.", None, "stop")


def test_streamed_calls_add_up_to_the_whole_ones(served):
    request = {"model": served.model, "messages": user(TWO), "tools": TOOLS, "temperature": 0, "n": 2}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in served.official.chat.completions.create(**request, stream=True, logprobs=True):
        state.handle_chunk(chunk)
    streamed, whole = state.get_final_completion().choices, ask(served, TWO, n=2, logprobs=True).choices
    for choice in (*streamed, *whole):
        assert calls_in(choice) == [["book", {"seats": 1}], ["book", {"seats": 3}]]
        assert "".join(each.token for each in choice.logprobs.content).count("</tool_call>") == 2
    assert len({call.id for choice in streamed for call in choice.message.tool_calls}) == 4


def test_tool_choice_and_parallel_tool_calls_overrule_the_model(served):
    def answer(question, **options):
        return ask(served, question, **options).choices[0]

    assert calls_in(answer(TWO, parallel_tool_calls=False)) == [["book", {"seats": 1}]]
    wait = {"type": "function", "function": {"name": "wait"}}
    assert calls_in(answer(ONE, tool_choice=wait)) == [["wait", {}]]
    refrained = answer(ONE, tool_choice="none", max_tokens=40)
    assert (calls_in(refrained), "<tool_call>" in refrained.message.content) == ([], False)
    assert calls_in(answer(BROKEN, tool_choice="required", parallel_tool_calls=False))[0][0] in (
        "book",
        "wait",
    )


def test_a_call_that_does_not_parse_or_names_no_given_tool_comes_back_as_text(served):
    (choice,) = ask(served, BROKEN).choices
    assert (choice.message.content, choice.message.tool_calls) == (MALFORMED, None)
    renamed = json.loads(json.dumps(TOOLS).replace('"book"', '"cook"'))
    assert '{"name": "book"' in ask(served, ONE, tools=renamed).choices[0].message.content


def test_a_model_that_knows_no_json_fills_in_a_pydantic_class(served):
    class Ticket(pydantic.BaseModel):
        port: Literal["isle", "bay"]
        returning: bool

    answers = served.official.chat.completions.parse(
        model=served.model,
        temperature=2,
        messages=user(ONE),
        response_format=Ticket,
        n=8,
        seed=1,
        max_tokens=400,
    )
    assert [type(choice.message.parsed) for choice in answers.choices] == [Ticket] * 8
    anything = ask(served, ONE, tools=[], response_format={"type": "json_object"}, max_tokens=5)
    assert anything.choices[0].message.content.startswith("{")


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def as_tool(schema, **more):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema} | more}]}


WIDE = {"properties": {f"a{n}": {} for n in range(9000)}}  # it takes over a second to compile
COSTLY = [{"type": "function", "function": {"name": f"f{n}", "parameters": WIDE}} for n in range(20)]
SCHEMA = "response_format.json_schema.schema"


@pytest.mark.parametrize(
    ("param", "cause", "options"),
    [
        (SCHEMA, "uniqueItems", as_format({"type": "array", "uniqueItems": True})),
        (SCHEMA, "Unsatisfiable", as_format({"type": "integer", "minimum": 2, "maximum": 1})),
        (SCHEMA, "cannot be compiled", as_format({"$ref": "#/$defs/missing"})),
        (SCHEMA, "128 KiB", as_format({"enum": list(range(40_000))})),
        (SCHEMA, "64 deep", as_format(json.loads('{"items":' * 70 + "{}" + "}" * 70))),
        ("tools", "CPU time", {"tools": COSTLY, "tool_choice": "required"}),
        ("tools.0.function.parameters", "foo", as_tool({"properties": {"a": {"type": "foo"}}}, strict=True)),
        ("tools.0.function.parameters", "object", as_tool({"type": "string"})),
        (SCHEMA, "wrapped twice", as_format({"name": "a", "schema": {"type": "object"}})),
        (
            "response_format.schema",
            "Write response_format as",
            {"response_format": {"type": "json_schema", "schema": {}}},
        ),
        ("tools.0.name", "Write a tool as", {"tools": [{"type": "function", "name": "f"}]}),
        ("functions", "Give each in tools", {"functions": [{"name": "f"}]}),
        ("tools", "twice", {"tools": TOOLS * 2}),
        ("tool_choice", "no tools", {"tools": [], "tool_choice": "required"}),
        ("tool_choice", "sink", {"tool_choice": {"type": "function", "function": {"name": "sink"}}}),
        ("top_logprobs", "needs logprobs", {"top_logprobs": 2}),
        ("n", "16", {"n": 17}),
    ],
)
def test_a_bad_request_is_refused_by_name(served, param, cause, options):
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        ask(served, ONE, **options)
    assert refused.value.param == param


def test_a_history_with_broken_arguments_is_refused(served):
    broken = calling(2)
    broken["tool_calls"][0]["function"]["arguments"] = "{"
    with pytest.raises(openai.BadRequestError, match="message 2"):
        ask(served, ONE, broken, *user(ONE))


def test_the_evaluation_compares_names_and_arguments_and_a_sample_has_the_tools(served):
    scores = {each["measure"]: each["result"]["value"] for each in served.report["evaluations"]}
    assert scores == {"accuracy": 2 / 4, "name_accuracy": 3 / 4}
    assert served.report["samples"][0]["after"] == 'book({"seats": 2})'


def test_the_client_and_the_command_have_tools(served, command, tmp_path, monkeypatch):
    client, calls = served.client, []
    assert client.chat(served.model, ONE, tools=TOOLS, temperature=0, on_tool_call=calls.append) == ""
    whole = client.chat_completion(served.model, ONE, tools=TOOLS, temperature=0)
    assert [calls[0]["function"]] == [c["function"] for c in whole["choices"][0]["message"]["tool_calls"]]
    with pytest.raises(InputError, match="chat_completion"):
        client.chat(served.model, ONE, tools=TOOLS)

    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    chat = "chat", served.model, "--url", served.service.url
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{ONE}\nbooked\n"))
    assert command(*chat, "--tools", str(tools)).out == 'book({"seats": 2})\nDone.\n'
    assert command(*chat, ONE, "--tools", str(tools), "--tool-choice", "wait").out == "wait({})\n"
    wrapped = as_format({"enum": ["isle"]})["response_format"]
    for content in (wrapped, wrapped["json_schema"], wrapped["json_schema"]["schema"]):
        (schema := tmp_path / "schema.json").write_text(json.dumps(content))
        assert command(*chat, ONE, "--json-schema", str(schema)).out == '"isle"\n'
    options = "--n", "2", "--logprobs", "3", "--max-tokens", "1", "--tools", str(tools)
    several = json.loads(command(*chat, ONE, *options).out)
    assert [len(each["logprobs"]["content"][0]["top_logprobs"]) for each in several["choices"]] == [3, 3]
    assert command(*chat, ONE, "--tools", str(tmp_path / "missing.json")).status == 2


def test_langchain_and_litellm_chat_with_tools(served):
    program, url = Path(__file__).with_name("other_clients.py"), f"{served.service.url}/v1"
    ran = subprocess.run(
        [sys.executable, program, url, served.model, json.dumps(TOOLS), ONE], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == [[BOOKED, BOOKED, "Done."]] * 2
