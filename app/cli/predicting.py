"""The command that predicts with a finished run or a base model, here or through a service."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import loraworks
from app.cli import display
from app.cli.options import AsJson, Overrides, is_project
from app.cli.remote import Key, Url
from loraworks.errors import ConflictError, InputError
from loraworks.formats import outputs
from loraworks.run.preload import preload_libraries
from loraworks.spec import Dataset
from loraworks.spec.config_file import with_overrides
from loraworks.spec.paths import HUB_ID, exists
from loraworks.spec.prediction import BasePredictionOptions, PredictionOptions
from loraworks.system.locks import locked_or_refused
from loraworks.system.terminal import plain, progress_bar, say

cli = typer.Typer()


@cli.command()
def predict(
    run: Annotated[
        str, typer.Argument(help="A run's folder, a project's id, or a base model.", show_default=False)
    ],
    file: Annotated[Path | None, typer.Argument(help="The rows to predict on.", show_default=False)] = None,
    output: Annotated[Path | None, typer.Option(help="A new .csv, .tsv or .jsonl file.")] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="In place of a file: print the heads' predictions for this text.")
    ] = None,
    overrides: Overrides = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or mps. Not for a project.")] = "auto",
    service: Annotated[bool, typer.Option("--service", help="Run a base model on the service.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Add a run's predictions to every row of a file. If it is interrupted, run it again to go on."""
    if is_project(run) and device != "auto":
        raise InputError("--device applies to a run's folder. A project uses the device that it trained on.")
    is_base_model = not is_project(run) and _is_base_model(run, is_remote=service)
    if service and not (is_project(run) or is_base_model):
        raise InputError("--service takes a base model or a project's id, and not a run's folder.")
    client = loraworks.Client(url, key) if service or is_project(run) else None
    if text and is_base_model:
        raise InputError(f"--text needs a run that has heads, and {run} is no run. Give a file of prompts.")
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
    settings = with_overrides({"base_model": run, "device": device} if is_base_model else {}, overrides or ())
    options = (BasePredictionOptions if is_base_model else PredictionOptions).parse(settings)
    given = options.model_dump(exclude_defaults=True)
    if not client:
        result = _predict_file(Path(run), file, output, options.for_file(output.name), device)
    elif is_base_model:
        result = client.predict_with_base_model(given.pop("base_model"), file, output, **given)
    else:
        result = client.predict_file(run, file, output, **given)
    for note in (*result["errors"], *result["notes"]):
        say(note, "yellow")
    if as_json:
        return print(outputs.to_json(result, indent=2))
    done = f"{result['rows'] - result['failed']:,} of {result['rows']:,} rows"
    display.show_facts({"Predicted": done, "New columns": ", ".join(result["new_columns"]) or None})
    return display.out.print(plain(f"The predictions are in {output}"), soft_wrap=True)


def _is_base_model(name: str, is_remote: bool) -> bool:
    """A missing folder inside one that exists is taken for a mistyped run, and not for a hub id."""
    if exists(folder := Path(name)):
        return exists(folder / "config.json") and not exists(folder / outputs.DESCRIPTION)
    return is_remote or (bool(HUB_ID.fullmatch(name)) and not ("/" in name and exists(folder.parent)))


def _predict_texts(run: str, texts: list[str], device: str) -> list[dict[str, Any]]:
    preload_libraries()
    return loraworks.load(run, device=device).predict(texts, probabilities=True)


def _predict_file(
    run: Path, file: Path, output: Path, options: PredictionOptions, device: str
) -> dict[str, Any]:
    display.show_log()
    preload_libraries()
    from loraworks.data.readers.sources import find_source
    from loraworks.predictions.models import base_model, result_of_run
    from loraworks.predictions.run import run_predictions

    source = find_source(Dataset(path=str(file)), {})
    if isinstance(options, BasePredictionOptions):
        model, options = base_model(options.spec({"dataset_path": str(file)})), options.options()
    else:
        model = result_of_run(run, device)
    with _work_folder(output) as work, progress_bar(counts_rows=True) as show:
        return asdict(run_predictions(model, source, options, work, output, lambda now: show(vars(now))))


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
