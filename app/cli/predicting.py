"""The command that predicts with a finished run, here or through a service."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import loraworks
from app.cli import display
from app.cli.options import AsJson, Overrides, Run, is_project
from app.cli.remote import Key, Url
from loraworks.errors import ConflictError, InputError
from loraworks.formats import outputs
from loraworks.run.preload import preload_libraries
from loraworks.spec import Dataset
from loraworks.spec.config_file import with_overrides
from loraworks.spec.prediction import PredictionOptions
from loraworks.system.locks import locked_or_refused
from loraworks.system.terminal import plain, progress_bar, say

cli = typer.Typer()


@cli.command()
def predict(
    run: Run,
    file: Annotated[Path | None, typer.Argument(help="The rows to predict on.", show_default=False)] = None,
    output: Annotated[Path | None, typer.Option(help="A new .csv, .tsv or .jsonl file.")] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="In place of a file: print the heads' predictions for this text.")
    ] = None,
    overrides: Overrides = None,
    device: Annotated[str, typer.Option(help="For a run's folder: auto, cpu, cuda or mps.")] = "auto",
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Add a run's predictions to every row of a file. If it is interrupted, run it again to go on."""
    if is_project(run) and device != "auto":
        raise InputError("--device applies to a run's folder. A project uses the device that it trained on.")
    client = loraworks.Client(url, key) if is_project(run) else None
    if text:
        if file or output or overrides:
            raise InputError("--text prints its predictions, and takes no file, --output or --set.")
        return print(
            outputs.to_json(client.predict(run, text) if client else _predict_texts(run, text, device), 2)
        )
    if not (file and output):
        raise InputError("Name a file and its --output, or give --text.")
    if output.exists():
        raise ConflictError(f"{output} exists already. Delete it, or choose another name.")
    options = PredictionOptions.parse(with_overrides({}, overrides or ())).for_file(output.name)
    if client:
        result = client.predict_file(run, file, output, **options.model_dump(exclude_defaults=True))
    else:
        result = _predict_file(Path(run), file, output, options, device)
    for note in (*result["errors"], *result["notes"]):
        say(note, "yellow")
    if as_json:
        return print(outputs.to_json(result, indent=2))
    done = f"{result['rows'] - result['failed']:,} of {result['rows']:,} rows"
    display.show_facts({"Predicted": done, "New columns": ", ".join(result["new_columns"]) or None})
    return display.out.print(plain(f"The predictions are in {output}"), soft_wrap=True)


def _predict_texts(run: str, texts: list[str], device: str) -> list[dict[str, Any]]:
    preload_libraries()
    return loraworks.load(run, device=device).predict(texts, probabilities=True)


def _predict_file(
    run: Path, file: Path, output: Path, options: PredictionOptions, device: str
) -> dict[str, Any]:
    display.show_log()
    preload_libraries()
    from loraworks.data.readers.sources import find_source
    from loraworks.models.description import ExportDescription
    from loraworks.predictions.run import run_predictions

    description, source = ExportDescription.read(run), find_source(Dataset(path=str(file)), {})
    with _work_folder(output) as work, progress_bar(counts_rows=True) as show:
        return asdict(
            run_predictions(description, source, options, device, work, output, lambda now: show(vars(now)))
        )


@contextmanager
def _work_folder(output: Path) -> Iterator[Path]:
    """Lock a hidden folder beside the output, which stays only if it has checkpoints to go on from."""
    work = output.with_name(f".{output.name}.progress")
    with locked_or_refused(work, f"Another process is writing {output}. Wait for it to end."):
        try:
            yield work
        finally:
            with suppress(OSError):
                work.rmdir()
