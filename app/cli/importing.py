"""The `import` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import AsJson
from loraworks.importing.configs import import_config
from loraworks.importing.files import read_foreign_config, with_local_paths
from loraworks.importing.schemas import ImportedConfig, NoteKind, Trainer, TrlObjective

cli = typer.Typer()

_HEADINGS: dict[NoteKind, str] = {
    "translated": "Translated",
    "not_needed": "No setting is needed",
    "different": "Done differently here, so check these",
    "unsupported": "Not supported",
}


@cli.command("import")
def import_(
    config: Annotated[
        Path, typer.Argument(help="The other trainer's YAML or JSON file.", show_default=False)
    ],
    trainer: Annotated[
        Trainer | None, typer.Option("--from", help="Its trainer. By default, its settings' names decide.")
    ] = None,
    devices: Annotated[
        int,
        typer.Option(min=1, max=1024, help="The number of GPUs it ran on, which multiplies its batch size."),
    ] = 1,
    dataset_info: Annotated[
        Path | None, typer.Option(help="LlamaFactory's dataset_info.json, if it is not in dataset_dir.")
    ] = None,
    objective: Annotated[
        TrlObjective | None,
        typer.Option(help="What a config for TRL trains. By default, its settings decide."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Translate a config for Axolotl, LlamaFactory or TRL. Prints YAML, and its notes on stderr."""
    imported = import_config(read_foreign_config(config, trainer, devices, dataset_info, objective))
    imported = with_local_paths(imported, config)
    if as_json:
        print(imported.model_dump_json(indent=2))
    else:
        print(imported.yaml, end="")
        _print_notes(imported)


def _print_notes(imported: ImportedConfig) -> None:
    print(f"Read as a config for {imported.trainer}.", file=sys.stderr)
    for kind, heading in _HEADINGS.items():
        settings_by_message: dict[str, list[str]] = {}
        for note in imported.notes:
            if note.kind == kind:
                settings_by_message.setdefault(note.message, []).append(note.setting)
        if settings_by_message:
            print(f"\n{heading}:", file=sys.stderr)
        for message, settings in settings_by_message.items():
            print(f"  {', '.join(settings)} -> {message}", file=sys.stderr)
