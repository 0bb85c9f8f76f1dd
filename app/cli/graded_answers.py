"""The command that shows the graded answers that a GRPO run keeps."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

import loraworks
from app.cli import display
from app.cli.options import AsJson, Run, is_project
from app.cli.remote import Key, Url
from loraworks.errors import NotFoundError
from loraworks.formats import outputs
from loraworks.formats.graded_answers import GradedAnswer, GradedGroup, with_steps
from loraworks.system.terminal import plain

cli = typer.Typer()

_STEPS_BEHIND = 100  # a service stores a step's answers a little after it reports the step


@cli.command()
def answers(
    run: Run,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Start at this step. Default: show the last ones.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="At most this many steps.")] = 3,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show a few of the answers that a GRPO run sampled in each step, with their rewards."""
    if is_project(run):
        client = loraworks.Client(url, key)
        after = step - 1 if step else max(0, client.get(run).current_step - limit - _STEPS_BEHIND)
        groups = client.graded_answers(run, after=after)
    else:
        groups = _from_folder(Path(run).expanduser(), step or 1)
    found = list(islice(groups, limit) if step else deque(groups, maxlen=limit))
    if not found:
        since = f" from step {step} on" if step else ""
        raise NotFoundError(
            f"{run} has no graded answers{since}. A run with a grader keeps some at each step."
        )
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        for group in map(GradedGroup.model_validate, found):
            _show(group)


def _from_folder(folder: Path, first: int) -> Iterator[dict[str, Any]]:
    if (path := folder / outputs.GRADED_ANSWERS).is_file():
        with path.open("rb") as file:
            yield from (json.loads(line) for step, line in with_steps(file) if step >= first)


def _show(group: GradedGroup) -> None:
    display.out.print(plain(f"\nStep {group.step}, {group.dataset} row {group.row + 1}", "bold"))
    display.out.print(plain(group.prompt.strip(), "dim"))
    table = Table("Reward", "Answer", "Grader", show_lines=True)
    table.columns[1].overflow = table.columns[2].overflow = "fold"
    for answer in group.answers:
        scores = [f"{name}: {score:.3g}" for name, score in answer.parts.items()]
        reward = plain(f"{answer.reward:.3g}", "green" if answer.advantage > 0 else "")
        table.add_row(reward, _text_of(answer), plain("\n".join([*scores, answer.reason or ""]).strip()))
    display.out.print(table)


def _text_of(answer: GradedAnswer) -> Text:
    reasoning = [plain(answer.reasoning, "dim")] if answer.reasoning else []
    cut = [plain(f"(cut at {answer.tokens} tokens)", "yellow")] if answer.truncated else []
    return Text("\n").join([*reasoning, plain(answer.text), *cut])
