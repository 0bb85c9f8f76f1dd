"""The library's calls that start a run."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from loraworks.run.planning import run_planning
from loraworks.run.training import run_training
from loraworks.spec import Spec, device_size
from loraworks.tasks.module import Given, ModuleRecipe


def train(
    spec: Spec | Mapping[str, Any], output: str | os.PathLike[str], *, resume: bool = False
) -> dict[str, Any]:
    """Train, write the adapter under `output`, and return the run's report.

    One device is trained on in this process, and several in a process each. Under torchrun, every
    rank makes this call.

    With `resume`, go on from the newest checkpoint in `output`. Progress goes to the `loraworks`
    logger. Raises a `LoraworksError` that names the cause and the fix.
    """
    return run_training(Spec.parse(spec), Path(output), lambda progress: None, resume=resume)


def train_module(
    module: Any,
    losses: Callable[[Any, list[Any]], Mapping[str, Any]],
    examples: Sequence[Any],
    output: str | os.PathLike[str],
    *,
    weights: Mapping[str, float],
    counts: Callable[[list[Any]], Mapping[str, int]] | None = None,
    held_out: Sequence[Any] = (),
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train your own `torch.nn.Module` in place, in this process, and return the run's report.

    `losses(module, some_examples)` gives each term of `weights`, summed over those examples. A term is
    divided by the step's count of it: the number of examples, unless `counts(examples)` has another.
    `settings` are the spec's, for the schedule, the device and what is kept.
    """
    given = Given(module, losses, weights, counts, examples, held_out)
    spec, recipe_for = given.spec(settings or {}), partial(ModuleRecipe, given)
    return run_training(spec, Path(output), lambda progress: None, resume=resume, recipe_for=recipe_for)


def plan(spec: Spec | Mapping[str, Any], *, device_memory: int | str | None = None) -> dict[str, Any]:
    """Measure whether and how a job fits on this machine. `fits` and `peak_memory_bytes` are always there.

    With `device_memory`, in bytes or as `"24GiB"`, estimate it for a device of that size, with no weights.
    """
    return run_planning(Spec.parse(spec), {}, None if device_memory is None else device_size(device_memory))
