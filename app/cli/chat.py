"""`loraworks chat`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import loraworks
from app.cli.options import AsJson
from app.cli.remote import Key, Url
from loraworks.client.chats import with_images
from loraworks.errors import encodable, first_line
from loraworks.system.strict_json import strict_json
from loraworks.system.terminal import plain, say

cli = typer.Typer()

Turn = dict[str, Any]


@cli.command()
def chat(
    model: Annotated[str, typer.Argument(help="A completed project's id, or a name from /v1/models.")],
    message: Annotated[str | None, typer.Argument(help="Without it, each line of stdin is a turn.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="A picture for the first message. Repeat it for more."
        ),
    ] = None,
    base: Annotated[bool, typer.Option("--base", help="Ask the project's base model instead.")] = False,
    system: Annotated[str | None, typer.Option(help="In place of the system prompt from training.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2, help="0 is greedy.")] = 0,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer. Default: 1024.")] = None,
    chat_template_kwargs: Annotated[
        str, typer.Option(help='Variables for the chat template, such as {"enable_thinking": false}.')
    ] = "{}",
    tools: Annotated[Path | None, typer.Option(help="A JSON file with a list of tools.")] = None,
    tool_choice: Annotated[str, typer.Option(help="auto, none, required, or a function's name.")] = "auto",
    parallel_tool_calls: Annotated[bool, typer.Option(help="Allow several calls in one answer.")] = True,
    json_schema: Annotated[Path | None, typer.Option(help="A JSON schema file for the answer.")] = None,
    n: Annotated[int, typer.Option("--n", min=1, help="Print a completion with this many answers.")] = 1,
    logprobs: Annotated[
        int | None, typer.Option(min=0, help="Print a completion with logprobs, and this many top_logprobs.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Talk with a tuned model. A thinking model's reasoning goes to stderr.

    After an answer with tool calls, the next lines of stdin are the tools' replies, one for each call.
    """
    try:
        variables = json.loads(chat_template_kwargs)
    except ValueError:
        raise typer.BadParameter(
            """Write it as JSON, such as '{"enable_thinking": false}'.""", param_hint="--chat-template-kwargs"
        ) from None
    named = {"type": "function", "function": {"name": encodable(tool_choice)}}
    options: dict[str, Any] = {
        "temperature": temperature,
        "max_tokens": max_tokens,
        "chat_template_kwargs": variables or None,
        "tools": tools and _read_json(tools, "--tools"),
        "tool_choice": tool_choice if tool_choice in ("auto", "none", "required") else named,
        "parallel_tool_calls": parallel_tool_calls,
    }
    if json_schema:
        schema = {"name": "answer", "schema": _read_schema(json_schema)}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    client, model = loraworks.Client(url, key), f"{model}:base" if base else model
    turns: list[Turn] = [{"role": "system", "content": system}] if system else []
    unanswered: list[Turn] = []  # the calls that have no reply yet
    for text in _typed() if message is None else [message]:
        speaker = (
            {"role": "tool", "tool_call_id": unanswered.pop(0)["id"]} if unanswered else {"role": "user"}
        )
        turns.append(speaker | {"content": encodable(text)})
        if image:
            turns[-1], image = with_images(turns[-1], image), None
        if unanswered:
            continue
        if n > 1 or logprobs is not None:
            more = {"n": n, "logprobs": logprobs is not None, "top_logprobs": logprobs}
            print(
                json.dumps(completion := client.chat_completion(model, turns, **options | more)), flush=True
            )
            turns.append(completion["choices"][0]["message"])
        else:
            turns.append(_print_answer(partial(client.chat_stream, model, turns, **options), as_json))
        unanswered = list(turns[-1].get("tool_calls", ()))


def _read_json(path: Path, option: str) -> Any:
    try:
        value = json.loads(path.read_bytes())
        strict_json(value)
    except (OSError, ValueError, RecursionError) as error:
        raise typer.BadParameter(
            f"{path} cannot be read as JSON ({first_line(error)}).", param_hint=option
        ) from None
    return value


def _read_schema(path: Path) -> Any:
    """Read a JSON schema, which may be inside the `response_format` or `json_schema` of OpenAI's requests."""
    value = _read_json(path, "--json-schema")
    for wrapper in ("json_schema", "schema"):  # neither is a keyword of JSON Schema
        if isinstance(value, dict) and isinstance(value.get(wrapper), dict):
            value = value[wrapper]
    return value


def _typed() -> Iterator[str]:
    if sys.stdin.isatty():
        say("Type a message. Ctrl-D ends the chat.", "dim")
    with suppress(EOFError):
        while True:
            yield from filter(str.strip, [input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")])


def _print_answer(stream: Callable[..., Iterator[str]], as_json: bool) -> Turn:
    """Print an answer as it arrives, then a line for each of its tool calls, and return it as a message."""
    answer: Turn = {"role": "assistant", "content": ""}
    calls: list[Turn] = []

    def on_reasoning(piece: str) -> None:
        answer["reasoning_content"] = answer.get("reasoning_content", "") + piece
        print("" if as_json else plain(piece), end="", file=sys.stderr, flush=True)

    for piece in stream(on_reasoning=on_reasoning, on_tool_call=calls.append):
        if "reasoning_content" in answer and not (answer["content"] or as_json):
            print("\n", file=sys.stderr, flush=True)
        answer["content"] += piece
        print("" if as_json else plain(piece), end="", flush=True)
    answer |= {"tool_calls": calls} if calls else {}
    lines = [""] * bool(answer["content"]) + ["{name}({arguments})".format(**c["function"]) for c in calls]
    print(json.dumps(answer) if as_json else plain("\n".join(lines)), flush=True)
    return answer
