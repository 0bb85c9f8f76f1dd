"""The command that shows the rows of an evaluation, the mistakes first."""

import json
from collections.abc import Iterator, Mapping, Sequence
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
from loraworks.errors import InputError, NotFoundError
from loraworks.formats import outputs
from loraworks.formats.evaluation import evaluation_names, rows_file
from loraworks.system.terminal import plain, say

cli = typer.Typer()

_SHOWN_CHARS = 400


@cli.command()
def mistakes(
    run: Run,
    evaluation: Annotated[str | None, typer.Argument(help="Its name, if there are several.")] = None,
    job: Annotated[
        str | None, typer.Option(help="A project's evaluation job, in place of its training.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="At most this many rows.")] = 20,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show the rows that the tuned model got wrong in an evaluation, or those of the highest perplexity."""
    if is_project(run):
        rows = _from_service(loraworks.Client(url, key), run, job, evaluation)
    elif job:
        raise InputError(f"--job needs a project's id, but {run} is a folder. Leave it out.")
    else:
        rows = _from_folder(Path(run).expanduser(), evaluation)
    found = [row for row in islice(rows, limit + 1) if not row["result_correct"]]
    if as_json:
        print(json.dumps(found[:limit], indent=2))
    elif found:
        display.out.print(_table(found[:limit]))
    else:
        say("The tuned model got every row right.")
    if len(found) > limit:
        say("There are more. Raise --limit to see them.")


def _from_service(
    client: "loraworks.Client", project: str, job: str | None, name: str | None
) -> Iterator[dict[str, Any]]:
    if not name:
        folder = f"{job}/{outputs.EVALUATIONS}/" if job else f"{outputs.EVALUATIONS}/"
        files = [path.removeprefix(folder) for path in client.artifacts(project) if path.startswith(folder)]
        name = _chosen(job or project, evaluation_names(files), None)
    return client.evaluation_rows(project, name, job=job)


def _from_folder(folder: Path, name: str | None) -> Iterator[dict[str, Any]]:
    names = evaluation_names(path.name for path in (folder / outputs.EVALUATIONS).glob("*"))
    with (folder / rows_file(_chosen(str(folder), names, name))).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _chosen(where: str, names: Sequence[str], name: str | None) -> str:
    if not names:
        raise NotFoundError(
            f"{where} has no evaluation's rows. Train with evaluations, name the folder that `loraworks "
            "evaluate --rows` wrote, or name a completed evaluation job with --job."
        )
    if name not in names and (name or len(names) > 1):
        raise InputError(f"Name one of the evaluations of {where}: {', '.join(names)}.")
    return name or names[0]


def _table(rows: Sequence[Mapping[str, Any]]) -> Table:
    table = Table("Row", "Input", "Expected", "Base", "Result", show_lines=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        given = row["input"]
        if isinstance(given, list) and given and isinstance(given[-1], dict):
            given = given[-1]["content"]  # the last turn of a conversation
        base, result = _cell(row["base"], "green" if row["base_correct"] else ""), _cell(row["result"])
        for cell, reward in ((base, row.get("base_reward")), (result, row.get("result_reward"))):
            if reward is not None:
                cell.append(f"\nreward {reward:.4g}", "dim")
        table.add_row(_cell(row["place"]), _cell(given), _cell(row["expected"]), base, result)
    return table


def _cell(value: Any, style: str = "") -> Text:
    if isinstance(value, float):
        value = f"{value:.4g}"
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return plain(text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…", style)
