"""The paths in a spec, and the check that keeps them inside the folders that an operator allows."""

import os
import re
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

from loraworks.errors import ModelError, SpecError
from loraworks.spec import Spec
from loraworks.spec.model_names import is_hub_id_or_folder

HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
HUB_SHORTHANDS = {"wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1")}
DATA_CACHE_VARIABLE = "LORAWORKS_DATA_CACHE"
_MODELS = ("base_model", "base_model_config", "initial_adapter", "teacher_model")


def default_home() -> Path:
    return Path(os.environ.get("LORAWORKS_HOME") or "~/.loraworks").expanduser().absolute()


def data_cache() -> Path:
    """Return the folder of the token and image caches. A service chooses one for each job."""
    return Path(os.environ.get(DATA_CACHE_VARIABLE) or default_home() / "cache")


def kernel_cache() -> Path:
    return default_home() / "cache" / "kernels"


def exists(path: Path) -> bool:
    """Like `Path.exists`, but return False for a name that the system rejects, such as a very long one."""
    return os.path.exists(path)  # noqa: PTH110


def map_paths(settings: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Return the settings with `change(value, param)` applied to each value that may be a path."""

    def changed(group: Any, keys: Sequence[str], prefix: str = "") -> Any:
        if not isinstance(group, dict):
            return group
        return group | {k: change(group[k], prefix + k) for k in keys if isinstance(group.get(k), str)}

    datasets = "dataset_path", "eval_dataset_path", "class_dataset_path", "dataset_name"
    result = changed(settings, (*_MODELS, *datasets))
    for group, keys in (("datasets", ("path", "name")), ("evaluations", ("path",))):
        if isinstance(entries := result.get(group), list):
            result[group] = [changed(entry, keys, f"{group}.{i}.") for i, entry in enumerate(entries)]
    evaluations = found if isinstance(found := result.get("evaluations"), list) else []
    for owner, prefix in [(result, ""), *((each, f"evaluations.{i}.") for i, each in enumerate(evaluations))]:
        if isinstance(owner, dict) and "grader" in owner:
            owner["grader"] = _map_judges(owner["grader"], change, f"{prefix}grader")
    return result


def _map_judges(grader: Any, change: Callable[[str, str], str], param: str, in_multi: bool = False) -> Any:
    if not isinstance(grader, dict):
        return grader
    if isinstance(parts := grader.get("graders"), dict) and not in_multi:
        mapped = {
            key: _map_judges(part, change, f"{param}.graders.{key}", True) for key, part in parts.items()
        }
        return grader | {"graders": mapped}
    if isinstance(model := grader.get("model"), str) and is_hub_id_or_folder(model):
        return grader | {"model": change(model, f"{param}.model")}
    return grader


def confine(
    spec: Spec,
    roots: Sequence[Path],
    private: Sequence[Path] = (),
    copied: Container[str] = (),
    unread: tuple[str, ...] = (),
) -> Spec:
    """Return the spec with its paths made absolute, or raise if one leads outside `roots`.

    A path that is inside one of `private`, or contains one, counts as outside. Datasets in `copied` are left
    unchanged, and so are the settings whose names start with one of `unread`.
    """
    roots, private = [root.resolve() for root in roots], [path.resolve() for path in private]

    def inside(path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in roots) and not any(
            real.is_relative_to(own) or own.is_relative_to(real) for own in private
        )

    def resolve(value: str, param: str) -> str:
        if param.startswith(unread) or (value in copied and not param.endswith((*_MODELS, ".model"))):
            return value
        # The working folder comes last, so that a file there cannot pass as a name on the hub.
        path = next((folder / value for folder in (*roots, Path.cwd()) if exists(folder / value)), None)
        may_be_on_hub = not param.endswith(("path", "adapter")) and HUB_ID.fullmatch(value)
        if path is None and (may_be_on_hub or (value in HUB_SHORTHANDS and param != "initial_adapter")):
            return value
        path = path or roots[0] / value
        # This is checked before existence, so that a caller cannot learn which outside paths exist.
        outside = next((p for p in _with_links(path, inside) if not inside(p)), None)
        if outside:
            through = (
                f" (through the link {outside.name})"
                if outside.is_symlink() and inside(outside.parent)
                else ""
            )
            raise SpecError(
                f'{param} "{value}" leads outside the data roots{through}. Move it into one of '
                f"{', '.join(map(str, roots))}, upload it (a folder as a zip), or add its folder to "
                "LORAWORKS_DATA_ROOTS.",
                param,
            )
        return os.path.normpath(path) if ".." not in path.parts else os.path.realpath(path)

    return Spec.parse(map_paths(spec.model_dump(exclude_unset=True), resolve))


def _with_links(path: Path, inside: Callable[[Path], bool]) -> list[Path]:
    """Return the path, and every symbolic link that reading it as a folder would follow."""
    found, folders, seen = [path], [path], set()
    for folder in folders:
        if inside(folder) and (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            for parent, subfolders, files in os.walk(folder):
                links = [p for name in subfolders + files if (p := Path(parent, name)).is_symlink()]
                found += links
                folders += [link for link in links if link.name in subfolders]
    return found


def check_model_name(name: str) -> None:
    """Check `base_model` as far as is possible without the network or the model's libraries."""
    folder = Path(name).expanduser()
    if not exists(folder):
        if not HUB_ID.fullmatch(name):
            raise ModelError(
                f'base_model "{name}" is neither a folder that exists nor a hub id such as '
                "HuggingFaceTB/SmolLM2-135M-Instruct.",
                "base_model",
            )
    elif not exists(folder / "config.json"):
        raise ModelError(
            f'base_model "{name}" has no config.json. Name a folder that save_pretrained wrote for a '
            "whole model, not an adapter. `loraworks merge` makes one from a run. A single file can only be "
            "Stable Diffusion, as .safetensors.",
            "base_model",
        )
