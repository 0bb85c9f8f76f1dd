"""`loraworks grade`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import loraworks
from app.cli.options import AsJson, Overrides
from app.cli.remote import Key, Url
from loraworks.errors import SpecError, encodable, first_line
from loraworks.spec.config_file import read_config, with_overrides
from loraworks.spec.grader_runs import GraderResult, GraderRun
from loraworks.system.terminal import say

cli = typer.Typer()


@cli.command(context_settings={"ignore_unknown_options": True})  # an answer may start with a minus sign
def grade(
    config: Annotated[
        Path, typer.Argument(help="A YAML or JSON file with a `grader`, such as a job's.", show_default=False)
    ],
    answer: Annotated[str, typer.Argument(help="The answer to grade.", show_default=False)],
    item: Annotated[str, typer.Option(help='The row as JSON, such as {"answer": 42}.')] = "{}",
    tool_calls: Annotated[str, typer.Option(help="The answer's tool calls, as a JSON list.")] = "[]",
    overrides: Overrides = None,
    on_service: Annotated[
        bool, typer.Option("--service", help="Grade on the service, with its Python graders and its models.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Try a grader on one answer. Exits with 1 if the grader fails on it."""
    settings = with_overrides(read_config(config), overrides or ())
    if not (grader := settings.get("grader")):
        raise SpecError(f"{config} has no grader. Write it under the key `grader`.", "grader")
    item_value, calls = _parsed(item, "--item"), _parsed(tool_calls, "--tool-calls")
    if on_service:
        result = loraworks.Client(url, key).grade(grader, encodable(answer), item_value, tool_calls=calls)
    else:
        from loraworks.grading.one_answer import grade_one
        from loraworks.grading.parts import GraderContext

        run = {"grader": grader, "model_sample": encodable(answer), "item": item_value, "tool_calls": calls}
        result = grade_one(GraderRun.parse(run), GraderContext(settings.get("device", "auto")))
    print(result.model_dump_json(indent=2) if as_json else _as_text(result))
    for line in filter(None, [] if as_json else [result.reason, result.error]):
        say(line)
    if result.error:
        raise typer.Exit(1)


def _parsed(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"Write it as JSON ({first_line(error)}).", param_hint=option) from None


def _as_text(result: GraderResult) -> str:
    verdict = {None: "", True: " (passed)", False: " (did not pass)"}[result.passed]
    parts = (f"  {name}: {score:g}" for name, score in result.parts.items())
    return "\n".join([f"reward: {result.reward:g}{verdict}", *parts])
