"""The library's calls that start a run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from loraworks.distributed.placement import must_start_ranks
from loraworks.distributed.supervisor import run_on_ranks
from loraworks.errors import SpecError
from loraworks.grading.functions import GradeFunction, provided, spec_with
from loraworks.ipc.job_kinds import PLAN, TRAIN
from loraworks.ipc.messages import JobRequest
from loraworks.run.planning import run_planning
from loraworks.run.training import run_training
from loraworks.spec import Spec, device_size
from loraworks.tasks.module import ModuleInputs, ModuleTaskBuilder


def train(
    spec: Spec | Mapping[str, Any],
    output: str | os.PathLike[str],
    *,
    resume: bool = False,
    grader: GradeFunction | None = None,
) -> dict[str, Any]:
    """Train, write the adapter under `output`, and return the run's report.

    One device is trained on in this process, and several in a process each. Under torchrun, every
    rank makes this call.

    With `resume`, go on from the newest checkpoint in `output`. Progress goes to the `loraworks`
    logger. Raises a `LoraworksError` that names the cause and the fix.

    `grader(sample, item)` returns an answer's reward, for reinforcement learning. It becomes the spec's
    `grader`, unless the spec already names it as a Python grader, in a `multi` grader or an evaluation.
    """
    with _with_function(spec, grader) as parsed:
        request = JobRequest(kind=TRAIN.name, spec=parsed, output=os.fspath(output), resume=resume)
        return run_on_ranks(request) if must_start_ranks(parsed) else run_training(request).to_dict()


@contextmanager
def _with_function(spec: Spec | Mapping[str, Any], function: GradeFunction | None) -> Iterator[Spec]:
    if function is None:
        yield Spec.parse(spec)
        return
    with provided(function) as grader:
        if must_start_ranks(parsed := spec_with(spec, grader)):
            raise SpecError(
                "A function cannot be sent to the processes of several devices. Start this script with "
                "torchrun, or install the function in LORAWORKS_GRADERS.",
                "grader",
            )
        yield parsed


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
    inputs = ModuleInputs(module, losses, weights, counts, examples, held_out)
    request = JobRequest(
        kind=TRAIN.name, spec=inputs.spec(settings or {}), output=os.fspath(output), resume=resume
    )
    return run_training(request, make_builder=partial(ModuleTaskBuilder, inputs)).to_dict()


def plan(
    spec: Spec | Mapping[str, Any],
    *,
    device_memory: int | str | None = None,
    grader: GradeFunction | None = None,
) -> dict[str, Any]:
    """Measure whether and how a job fits on this machine. `fits` and `peak_memory_bytes` are always there.

    With `device_memory`, in bytes or as `"24GiB"`, estimate it for a device of that size, with no weights.
    `grader` is as for `train`.
    """
    with _with_function(spec, grader) as parsed:
        size = None if device_memory is None else device_size(device_memory)
        if not size and must_start_ranks(parsed):
            return run_on_ranks(JobRequest(kind=PLAN.name, spec=parsed))
        return run_planning(parsed, {}, size).to_dict()
