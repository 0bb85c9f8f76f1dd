"""The commands. Results go to stdout, progress and warnings to stderr, and bad input exits with 2.

Each imports what it needs when it runs, so that `--help` is quick and `serve` never loads torch.
"""

import os
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from app.cli import (
    chat,
    exporting,
    graded_answers,
    grading,
    importing,
    keys,
    mistakes,
    predicting,
    remote,
    sweeping,
)
from app.cli.options import AsJson, Config, Overrides, spec_from
from loraworks.errors import DataError, InputError, LoraworksError
from loraworks.spec import device_size
from loraworks.spec.merge import MergeDtype

cli = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cli.add_typer(remote.cli)
cli.add_typer(chat.cli)
cli.add_typer(importing.cli)
cli.add_typer(exporting.cli)
cli.add_typer(sweeping.cli)
cli.add_typer(predicting.cli)
cli.add_typer(mistakes.cli)
cli.add_typer(graded_answers.cli)
cli.add_typer(grading.cli)
cli.add_typer(keys.cli, name="keys")

Host = Annotated[str, typer.Option(help="Any but a loopback address needs an API key to exist.")]
Port = Annotated[int, typer.Option(min=0, max=65_535)]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"loraworks {version('loraworks')}")
        raise typer.Exit


@cli.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fine-tune a model: a dataset and a base model in, a verified LoRA adapter out."""


@cli.command()
def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    worker: Annotated[bool, typer.Option(help="Run jobs too.")] = True,
) -> None:
    """Start the API and one worker."""
    from app.cli.serving import serve

    serve(host, port, worker)


@cli.command()
def worker() -> None:
    """Join a pool, and run its jobs. SIGTERM checkpoints them and hands them back."""
    from app.cli.serving import WORKER_COMMAND, migrated

    migrated(patient=True)
    os.execv(sys.executable, WORKER_COMMAND)


@cli.command()
def inference(host: Host = "127.0.0.1", port: Port = 8001) -> None:
    """Answer a pool's chats. The API forwards them here if LORAWORKS_INFERENCE_URL is set."""
    from app.cli.serving import serve_inference

    serve_inference(host, port)


@cli.command()
def doctor(
    as_json: AsJson = False,
    timeout: Annotated[
        int, typer.Option(min=1, max=3600, help="Seconds after which an unfinished check is a failure.")
    ] = 55,
) -> None:
    """Check the driver, each device, a training step and the compilers. Exits with 1 if a check fails."""
    from app.cli.doctor import run_doctor

    if not run_doctor(as_json, timeout):
        raise typer.Exit(1)


@cli.command()
def migrate() -> None:
    """Bring the database up to this version. `serve` and `worker` do so too."""
    from app.cli.serving import migrated

    migrated()
    print("The database is up to date.")


@cli.command()
def train(
    config: Config,
    output: Annotated[Path, typer.Option(help="The folder for the adapter, the checkpoints and the report.")],
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest checkpoint in the output folder.")
    ] = False,
) -> None:
    """Train here, with no service. Ctrl-C checkpoints and stops."""
    spec = spec_from(config, overrides)
    from app.cli.training import train_here

    train_here(spec, output, resume)


@cli.command()
def plan(
    config: Config,
    overrides: Overrides = None,
    as_json: AsJson = False,
    device_memory: Annotated[
        str | None, typer.Option(help="Estimate for a device of this size, such as 24GiB, with no weights.")
    ] = None,
) -> None:
    """Measure whether and how a job fits on this machine, or estimate it for another."""
    spec = spec_from(config, overrides)
    from app.cli.training import plan_here

    plan_here(spec, None if device_memory is None else device_size(device_memory), as_json)


@cli.command()
def evaluate(
    config: Config,
    output: Annotated[Path, typer.Option(help="The folder that `train` wrote. Nothing in it is changed.")],
    overrides: Overrides = None,
    rows: Annotated[
        Path | None, typer.Option(help="A folder for each row's answers, which `loraworks mistakes` shows.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a config's evaluations and sample prompts on the base and on a finished run."""
    spec = spec_from(config, overrides)
    from app.cli.training import evaluate_here

    evaluate_here(spec, output, rows, as_json)


@cli.command()
def merge(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its adapter/.", show_default=False)],
    output: Annotated[Path, typer.Option(help="A new folder for the merged model.")],
    dtype: Annotated[
        MergeDtype, typer.Option(help="The type that weights are stored in. auto is the base model's.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Merge an adapter into its base, for use with no PEFT."""
    from app.cli.training import merge_here

    merge_here(run, output, dtype, as_json)


@cli.command()
def data(
    path: Annotated[
        str,
        typer.Argument(
            help="A file, archive or folder, a hub dataset's name, or a job's YAML file.", show_default=False
        ),
    ],
    model: Annotated[
        str | None, typer.Option(help="Also tokenise for this model, and show what is trained.")
    ] = None,
    overrides: Overrides = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print every record, or with --model every sequence.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a dataset will be read as."""
    from app.cli.inspecting import inspect_data

    inspect_data(path, model, overrides or [], jsonl, as_json)


@cli.command()
def demo(overrides: Overrides = None) -> None:
    """Fine-tune a small model through a real service, and show its answers before and after."""
    from app.cli.demo import run_demo

    run_demo(overrides or [])


def main() -> None:
    try:
        cli()
    except LoraworksError as error:
        print(f"Error: {error.message}", file=sys.stderr)
        if isinstance(error, DataError) and re.search(r"\w=\S", error.message):
            print(
                "Give each setting as --set 'NAME=VALUE', or in the YAML file if there is one.",
                file=sys.stderr,
            )
        sys.exit(2 if isinstance(error, InputError) else 1)
