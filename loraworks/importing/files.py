"""Reading a config, and the files that go with it, from this machine."""

from pathlib import Path

from pydantic import ValidationError

from loraworks.errors import SpecError
from loraworks.importing.configs import parse_config
from loraworks.importing.llamafactory import DATASET_INFO, DEFAULT_DATASET_DIR
from loraworks.importing.schemas import (
    MAX_DATASET_INFO_CHARS,
    ForeignConfig,
    ImportedConfig,
    Trainer,
    TrlObjective,
)
from loraworks.spec import spec_error
from loraworks.spec.paths import exists, map_paths
from loraworks.system.encodings import detect_encoding


def read_foreign_config(
    path: Path,
    trainer: Trainer | None = None,
    devices: int = 1,
    dataset_info: Path | None = None,
    objective: TrlObjective | None = None,
) -> ForeignConfig:
    """Read a config. If it names LlamaFactory datasets, read their `dataset_info.json` too."""
    fields: dict[str, object] = {"config": (text := _read(path)), "trainer": trainer, "devices": devices}
    fields["objective"] = objective
    values = parse_config(text, str(path))
    if dataset_info is None and "dataset" in values:
        folder = str(values.get("dataset_dir") or DEFAULT_DATASET_DIR)
        dataset_info = _find(f"{folder}/{DATASET_INFO}", path) or _find(DATASET_INFO, path)
    if dataset_info:
        fields |= {"dataset_info": _read(dataset_info), "dataset_dir": str(dataset_info.absolute().parent)}
    try:
        return ForeignConfig.model_validate(fields)
    except ValidationError as error:
        raise spec_error(error.errors()) from None


def with_local_paths(imported: ImportedConfig, config: Path) -> ImportedConfig:
    """Make the paths that exist on this machine absolute, so that the spec can be saved anywhere."""

    def absolute(value: str, param: str) -> str:
        # A name that may be on the hub is looked up only where the other trainer would have looked.
        found = _find(value, config, search_parents=param.endswith(("path", "adapter")))
        return str(found.absolute()) if found else value

    return imported.model_copy(update={"spec": map_paths(imported.spec, absolute)})


def _find(name: str, config: Path, search_parents: bool = True) -> Path | None:
    """Find a file in the working folder, where other trainers look, or else in the config's parents."""
    parents = list(config.absolute().parents)
    folders = [Path.cwd(), *(parents[:3] if search_parents else parents[:1])]
    return next((folder / name for folder in folders if exists(folder / name)), None)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            encoding = detect_encoding(file)
        if encoding is None:
            raise SpecError(f"{path} is not text. Give a YAML or JSON file.")
        with path.open(encoding=encoding) as text:
            content = text.read(MAX_DATASET_INFO_CHARS + 1)
    except OSError as error:
        raise SpecError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SpecError(f"{path} has bytes that are not valid text. Save it as UTF-8.") from None
    if len(content) > MAX_DATASET_INFO_CHARS:
        raise SpecError(f"{path} is too large to be a config. Name the config, and not the data.")
    return content
