"""`loraworks sweep`, which runs here, and `loraworks sweeps`, whose commands call a service."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import loraworks
from app.cli import display
from app.cli.options import AsJson, Config, Overrides, spec_from
from app.cli.remote import Key, Url
from loraworks.client.sweeps import Sweep
from loraworks.errors import LoraworksError, SpecError
from loraworks.formats import outputs
from loraworks.formats.report import RunReport
from loraworks.formats.sweep import Trial, note_on_range
from loraworks.spec.config_file import parse_yaml
from loraworks.spec.sweep import MAX_TRIALS, SweepSpec
from loraworks.system.terminal import plain

cli = typer.Typer()
remote = typer.Typer(no_args_is_help=True, help="Run sweeps on a service.")
cli.add_typer(remote, name="sweeps")

Vary = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUES",
        help="A setting to vary: a list as rank=8,16 or a range as learning_rate=1e-4..1e-2. "
        "By default, the learning rate is varied.",
    ),
]
Trials = Annotated[int, typer.Option(min=1, max=MAX_TRIALS, help="The most trials to run.")]
Prune = Annotated[bool, typer.Option(help="Stop weak trials early.")]
SweepId = Annotated[str, typer.Argument(help="A sweep's id.", show_default=False)]


def _space(vary: Sequence[str]) -> dict[str, Any]:
    space: dict[str, Any] = {}
    for option in vary:
        name, _, text = (part.strip() for part in option.partition("="))
        if not text or name in space:
            raise SpecError(
                "--vary takes each setting once, as rank=8,16 or learning_rate=1e-4..1e-2, but got "
                f'"{option}".'
            )
        if text[0] in "[{":
            space[name] = parse_yaml(text, f"--vary {name}")
        elif ".." in text:
            low, high = text.split("..", 1)
            try:
                space[name] = {"low": float(low), "high": float(high)}
            except ValueError:
                raise SpecError(
                    f'--vary {name} needs a number at each end of its range, as in 8..64, but got "{text}".'
                ) from None
        else:
            space[name] = parse_yaml(f"[{text}]", f"--vary {name}")
    return space


def _held_out(trial: Trial, measure: str) -> str:
    if trial.eval_loss is None:
        return ""
    return f"{0 - trial.eval_loss if measure == 'reward' else trial.eval_loss:.5g}"


def _show_trials(trials: Sequence[Trial], best: Trial | None, measure: str) -> None:
    names = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    table = Table("Trial", *names, "Status", f"Held-out {measure}", box=None, pad_edge=False)
    for trial in trials:
        done = f" at {trial.curve[-1][0]:.0%}" if trial.status == "pruned" and trial.curve else ""
        table.add_row(
            str(trial.number),
            *(plain(trial.settings.get(name, "auto")) for name in names),
            "best" if trial == best else trial.status + done,
            _held_out(trial, measure),
            style="bold" if trial == best else "",
        )
    display.out.print(table)
    for trial in (trial for trial in trials if trial.error_message):
        display.out.print(plain(f"Trial {trial.number} failed: {trial.error_message}"))
    if best:
        where = f", {best.project_id}" if best.project_id else ""
        options = display.as_overrides(best.settings)
        display.out.print(plain(f"The best is trial {best.number}{where}: {options}"), soft_wrap=True)


@cli.command()
def sweep(
    config: Config,
    output: Annotated[Path, typer.Option(help="The folder for sweep.json and each trial's run.")],
    trials: Trials = 8,
    vary: Vary = None,
    overrides: Overrides = None,
    prune: Prune = True,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the sweep in the folder.")] = False,
    as_json: AsJson = False,
) -> None:
    """Search here for the settings with the best held-out loss or reward. Ctrl-C checkpoints and stops."""
    spec, space = spec_from(config, overrides), _space(vary or ())
    asked = SweepSpec.parse({"spec": spec, "space": space, "trials": trials, "prune": prune})
    from app.cli.training import stopping_on_signals
    from loraworks.jobs.local_sweep import run_sweep

    display.show_log()
    with stopping_on_signals(is_main=True) as reporter:
        report = run_sweep(asked, output, resume=resume, on_progress=reporter)
    if as_json:
        print(outputs.to_json(report.model_dump(mode="json"), indent=2))
    else:
        _show_trials(report.trials, report.best, asked.measure)
    if not report.best:
        raise LoraworksError("No trial completed. Each one's train.log says why.")
    if not as_json:
        if note := note_on_range(report.trials):
            display.out.print(plain(f"Note: {note}", "yellow"))
        folder = output / str(report.best.output)
        display.show_verdicts(RunReport.model_validate_json((folder / outputs.REPORT).read_bytes()).verdicts)
        display.out.print(plain(f"Its run is in {folder}"), soft_wrap=True)


def _show(found: Sweep, as_json: bool) -> None:
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        trials = f"{len(found.trials)} of {found.max_trials}"
        display.show_facts({"Id": found.id, "Status": found.status, "Trials": trials, "Note": found.note})
        _show_trials(found.trials, found.best, found.measure)


@remote.command()
def submit(
    config: Config,
    trials: Trials = 8,
    vary: Vary = None,
    overrides: Overrides = None,
    prune: Prune = True,
    max_parallel: Annotated[int, typer.Option(help="The most trials to have queued or running.")] = 4,
    wait: Annotated[bool, typer.Option(help="Wait for it to end, and show its trials.")] = True,
    url: Url = None,
    key: Key = None,
) -> None:
    """Send a sweep and its data files to a service, and print its id."""
    spec, space, client = spec_from(config, overrides), _space(vary or ()), loraworks.Client(url, key)
    created = client.create_sweep(spec, space, trials=trials, prune=prune, max_parallel=max_parallel)
    print(created.id, flush=True)
    if wait:
        ended = client.wait_for_sweep(created)
        with redirect_stdout(sys.stderr):  # stdout has the id alone, for scripts
            _show(ended, as_json=False)


@remote.command("list")
def list_sweeps(
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="At most this many.")] = 20,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show a service's sweeps, the newest first."""
    found = list(islice(loraworks.Client(url, key).sweeps(), limit))
    if as_json:
        return print(
            json.dumps([each.model_dump(mode="json", exclude={"trials"}) for each in found], indent=2)
        )
    table = Table("Id", "Status", "Best", "Name or model", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for each in found:
        best = f"{each.measure} {_held_out(each.best, each.measure)}" if each.best else ""
        table.add_row(each.id, each.status, best, plain(each.name or each.base_model))
    return display.out.print(table)


@remote.command()
def status(sweep: SweepId, as_json: AsJson = False, url: Url = None, key: Key = None) -> None:
    """Show a sweep's trials, and the best so far."""
    _show(loraworks.Client(url, key).get_sweep(sweep), as_json)


@remote.command()
def cancel(sweep: SweepId, as_json: AsJson = False, url: Url = None, key: Key = None) -> None:
    """Cancel a sweep, and its trials that have not ended."""
    _show(loraworks.Client(url, key).cancel_sweep(sweep), as_json)


@remote.command()
def delete(
    sweep: SweepId,
    projects: Annotated[bool, typer.Option("--projects", help="Also delete its trials' projects.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Delete a sweep that has ended."""
    loraworks.Client(url, key).delete_sweep(sweep, projects=projects)
