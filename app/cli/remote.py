"""The commands that call a service."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

import loraworks
from app.cli import display
from app.cli.options import AsJson, Config, Overrides, spec_from
from loraworks.errors import ConflictError, InputError
from loraworks.formats import outputs
from loraworks.formats.report import RunReport, Verdict
from loraworks.spec.config_file import with_overrides
from loraworks.system.sizes import format_size
from loraworks.system.terminal import plain, say

cli = typer.Typer()

Url = Annotated[
    str | None, typer.Option(envvar="LORAWORKS_URL", help="The service. Default: http://127.0.0.1:8000.")
]
Key = Annotated[str | None, typer.Option(envvar="LORAWORKS_API_KEY", help="An API key.")]
ProjectId = Annotated[str, typer.Argument(help="A project's id.", show_default=False)]
Wait = Annotated[bool, typer.Option(help="Show progress until the job ends.")]
Download = Annotated[Path | None, typer.Option(help="Download the results into this folder.")]


@cli.command()
def submit(
    config: Config,
    overrides: Overrides = None,
    wait: Wait = True,
    output: Download = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Send a job and its data files to a service, and print the project's id."""
    spec, client = spec_from(config, overrides), loraworks.Client(url, key)
    _run(client, partial(client.create, spec), wait, output)


@cli.command()
def clone(
    project: ProjectId,
    overrides: Overrides = None,
    wait: Wait = True,
    output: Download = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Train a project's job again with some settings changed, and print the new project's id."""
    changes, client = with_overrides({}, overrides or ()), loraworks.Client(url, key)
    _run(client, partial(client.clone, project, **changes), wait, output)


def _run(
    client: "loraworks.Client", create: Callable[[], "loraworks.Project"], wait: bool, output: Path | None
) -> None:
    if output and not wait:
        raise InputError("--output needs the job to finish. Leave --no-wait out.")
    if output and (output / outputs.REPORT).exists():
        raise ConflictError(f"{output} already holds a run. Choose another folder.")
    project = client.start(create())
    print(project.id, flush=True)
    if wait:
        report = RunReport.model_validate(client.wait(project))
        if output:
            client.download(project, output)
        for note in report.notes:  # `train` shows these in its log
            say(note, "yellow")
        with redirect_stdout(sys.stderr):  # stdout has the id alone, for scripts
            display.show_report(report, output or f"{client.url}/api/v1/projects/{project.id}/artifacts")


@cli.command("list")
def list_projects(
    status: Annotated[str | None, typer.Option(help="Only those with this status, such as running.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="At most this many.")] = 20,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show a service's projects, the newest first."""
    found = list(islice(loraworks.Client(url, key).projects(status), limit + 1))
    if as_json:
        print(json.dumps([project.model_dump(mode="json") for project in found[:limit]], indent=2))
    elif found:
        table, with_owners = Table(box=None, pad_edge=False), any(each.owner_name for each in found)
        for title in ("Id", "Status", "Done", "Created", *["Owner"] * with_owners, "Name or model"):
            table.add_column(title, no_wrap=title != "Name or model", overflow="fold")
        for each in found[:limit]:
            cells: tuple[str | Text, ...] = (
                each.id,
                each.status,
                f"{each.progress:.0%}",
                f"{each.created_at.astimezone():%b %d %H:%M}",
                *[plain(each.owner_name or "(no key)")] * with_owners,
            )
            table.add_row(*cells, plain(each.name or each.base_model))
        display.out.print(table)
    else:
        say(f"No project is {status}." if status else "There are no projects. `loraworks submit` makes one.")
    if len(found) > limit:
        say("There are more. Raise --limit to see them.")


def _local_time(moment: str | None) -> str | None:
    return moment and f"{datetime.fromisoformat(moment).astimezone():%b %d %H:%M}"


def _show(project: "loraworks.Project", as_json: bool) -> None:
    now = project.model_dump(mode="json")
    if as_json:
        return print(json.dumps(now, indent=2))
    held_out = "Held-out loss before training" if now.get("eval_step") == 0 else "Held-out loss"
    if project.status == "completed" and 0 < (now.get("eval_step") or 0) < project.current_step:
        held_out += f" of the exported step, {now['eval_step']}"
    losses = {"Loss": project.current_loss, held_out: project.eval_loss}
    if now.get("grader"):
        reward = None if project.eval_loss is None else 0 - project.eval_loss
        losses = {"Reward": now.get("current_reward"), held_out.replace("loss", "reward"): reward}
    display.show_facts(
        {
            "Id": project.id,
            "Name": project.name,
            "Owner": project.owner_name,
            "Model": project.base_model,
            "Status": ", ".join(filter(None, (project.status, project.phase))),
            "Place in the queue": now["queue_position"],
            "Expected start": _local_time(now.get("expected_start_at")),
            "Note": now["queue_note"],
            "Step": project.total_steps and f"{project.current_step} of {project.total_steps}",
            **{name: f"{loss:.4f}" for name, loss in losses.items() if loss is not None},
            "Time left": timedelta(seconds=round(project.eta_seconds)) if project.eta_seconds else None,
            "Error": project.error_message,
        }
    )
    return display.show_verdicts([Verdict(**each) for each in now.get("verdicts", ())])


@cli.command()
def status(
    project: ProjectId,
    wait: Annotated[float, typer.Option(min=0, max=300, help="First wait this long for a change.")] = 0,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show how far a project is."""
    client = loraworks.Client(url, key)
    if wait:
        client.progress(project, wait=wait)
    _show(client.get(project), as_json)


@cli.command()
def whoami(as_json: AsJson = False, url: Url = None, key: Key = None) -> None:
    """Show whose key this is, and how much of its limits it is using."""
    found = loraworks.Client(url, key).current_key()
    if as_json:
        return print(json.dumps(found, indent=2))
    own = found["key"] or {"name": "The service has no keys.", "admin": False}
    print(own["name"] + " (admin)" * own["admin"])
    for name, shown in (("running_jobs", str), ("queued_jobs", str), ("stored_bytes", format_size)):
        limit = "" if (most := own.get(f"max_{name}")) is None else f" of {shown(most)}"
        print(f"{name}: {shown(found[name])}{limit}")
    return print(f"max_priority: {'no limit' if (most := own.get('max_priority')) is None else most}")


@cli.command()
def usage(
    since: Annotated[str | None, typer.Option(help="The first day to count, such as 2026-01-01.")] = None,
    until: Annotated[str | None, typer.Option(help="The last day to count. Days are in UTC.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show your key's device time and tokens, or every key's if yours is an admin key."""
    found = loraworks.Client(url, key).usage(since, until)
    if as_json:
        return print(json.dumps(found, indent=2))
    table = Table("Key", "Device-hours", "Tokens", "Devices", box=None, pad_edge=False)
    for each in found:
        figures = f"{each['device_seconds'] / 3600:,.3f}", f"{each['tokens']:,}"
        table.add_row(each["name"] or "(no key)", *figures, plain(", ".join(each["devices"])))
    return display.out.print(table)


@cli.command()
def plans(as_json: AsJson = False, url: Url = None, key: Key = None) -> None:
    """List the plans that a service was asked for in the last day, the newest first."""
    found = list(loraworks.Client(url, key).plans())
    if as_json:
        return print(json.dumps(found, indent=2))
    table = Table("Id", "Status", "Fits", "Created", "Model", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for each in found:
        fits = {True: "yes", False: "no", None: ""}[each["fits"]]
        table.add_row(
            each["id"], each["status"], fits, _local_time(each["created_at"]), plain(each["base_model"])
        )
    return display.out.print(table)


@cli.command()
def logs(
    project: ProjectId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the project ends.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Print a project's log."""
    for line in loraworks.Client(url, key).logs(project, follow=follow):
        print(json.dumps({"line": line}) if as_json else plain(line), flush=True)


@cli.command()
def cancel(project: ProjectId, as_json: AsJson = False, url: Url = None, key: Key = None) -> None:
    """Stop a project. Its checkpoints are kept."""
    _show(loraworks.Client(url, key).cancel(project), as_json)


@cli.command()
def download(
    project: ProjectId,
    only: Annotated[str | None, typer.Argument(help="One file or folder, such as adapter.")] = None,
    output: Annotated[Path | None, typer.Option(help="The folder. Default: one named as the id.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Fetch a project's results, and print where each file is."""
    paths = list(map(str, loraworks.Client(url, key).download(project, output or project, only)))
    print(json.dumps(paths, indent=2) if as_json else plain("\n".join(paths)))
