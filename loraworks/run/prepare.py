"""The first stage of a run: check the settings, prepare the data, and resolve the spec."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from loraworks.devices.selection import PRECISIONS, choose_device, choose_precision
from loraworks.distributed.group import Ranks
from loraworks.distributed.placement import with_num_devices
from loraworks.errors import DataError, SpecError
from loraworks.formats.plan import Parallelism
from loraworks.formats.provenance import BaseModelVersion
from loraworks.hub.fingerprint import what_changed
from loraworks.ipc.progress import ProgressReporter
from loraworks.memory.parameters import ParameterCounts
from loraworks.spec import ResolvedSpec, Spec, Tag
from loraworks.tasks.builder import TaskBuilder
from loraworks.trackers.supervisor import check_trackers


@dataclass(frozen=True)
class PreparedRun:
    """Everything that is known about a run before its weights are loaded."""

    requested: Spec  # as the user gave it, which is what a resumed run is compared with
    spec: ResolvedSpec  # what the run trains with
    builder: TaskBuilder
    parameter_counts: ParameterCounts
    device: torch.device
    ranks: Ranks
    parallelism: Parallelism
    notes: tuple[str, ...]  # warnings for the log and the report

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.spec.mixed_precision]

    def parameter_bytes(self) -> dict[str, int]:
        """Return what the weights, the gradients and the optimiser's state take on each device."""
        shards = self.ranks.size if self.parallelism == "fsdp" else 1
        return self.parameter_counts.bytes_by_part(self.spec, self.dtype, shards)


def prepare(
    spec: Spec, make_builder: Callable[[Spec], TaskBuilder], ranks: Ranks, progress: ProgressReporter
) -> PreparedRun:
    spec = with_num_devices(spec, ranks.info)
    progress.update(phase="preparing")
    device = choose_device(spec, ranks.info)
    check_trackers(spec)
    builder = make_builder(spec)
    _check_against_data(spec, builder)
    run = PreparedRun(
        requested=spec,
        spec=_resolve(builder, device),
        builder=builder,
        parameter_counts=builder.parameter_counts,
        device=device,
        ranks=ranks,
        parallelism="none" if ranks.size == 1 else "fsdp" if spec.parallelism == "fsdp" else "ddp",
        notes=(*builder.notes, *_notes_on_settings(spec, builder)),
    )
    _check_ranks_agree(run)
    progress.update(total_steps=builder.order.total_steps)
    return run


def _check_against_data(spec: Spec, builder: TaskBuilder) -> None:
    if spec.parallelism == "fsdp" and (name := builder.spec.unshardable()):
        raise SpecError(
            f"The initial adapter has {name}, which cannot go with parallelism=fsdp. Use ddp.", name
        )
    if (name := spec.needs_held_out()) and not builder.held_out:
        raise SpecError(
            f"{name} needs held-out data, and there are too few examples for a split. Set "
            "eval_fraction or eval_dataset_path.",
            name,
        )


def _resolve(builder: TaskBuilder, device: torch.device) -> ResolvedSpec:
    spec, order = builder.spec, builder.order
    # Evaluate five times, or less often if that would take over about a tenth of the run. Evaluating an
    # example costs a third of training on it.
    usual_eval_steps = max(
        math.ceil(order.total_steps / 5),
        math.ceil(3 * len(builder.held_out) * builder.held_out_weight / order.per_step),
    )
    return ResolvedSpec.of(
        spec,
        eval_steps=usual_eval_steps if spec.eval_steps == "auto" else spec.eval_steps,
        device=device.type,
        mixed_precision=choose_precision(spec, device),
    )


def _notes_on_settings(spec: Spec, builder: TaskBuilder) -> Iterator[str]:
    """Yield a note for each setting that will not have the effect that the user probably expects."""
    order = builder.order
    if spec.max_steps and spec.differs("num_epochs"):
        yield f"max_steps is set, so the run has {spec.max_steps} steps whatever num_epochs says."
    if builder.spec.warmup_length(order.total_steps) >= order.total_steps:
        name = "warmup_steps" if spec.warmup_steps else "warmup_ratio"
        yield f"{name} covers every step of the run, so the learning rate never reaches its peak."
    if spec.eval_steps != "auto" and not builder.held_out:
        yield "eval_steps is set, but there is no held-out data to evaluate."
    if spec.num_devices > order.per_step:
        yield (
            f"A step has {order.per_step} examples, too few for {spec.num_devices} devices to have one "
            "each. Raise batch_size to use them all."
        )


def _check_ranks_agree(run: PreparedRun) -> None:
    own = run.spec.model_dump(exclude=set(Spec.fields_with(Tag.PER_MACHINE)))
    own["base_model"] = run.parameter_counts.total  # its path may differ, but its size may not
    views = run.ranks.all_gather((own, run.builder.fingerprint, run.builder.origin))
    main_settings, main_data, main_origin = views[0]
    for rank, (settings, data, origin) in enumerate(views):
        if name := next((name for name, value in main_settings.items() if settings[name] != value), None):
            raise SpecError(f"{name} differs between ranks 0 and {rank}. Give all the same.", name)
        for name in ("base_model", "teacher_model"):
            if _weights_differ(getattr(main_origin, name), getattr(origin, name)):
                raise SpecError(
                    f"The weights of {name} differ between ranks 0 and {rank}. Give all the same.", name
                )
        if data != main_data:
            raise DataError(f"The data differs between ranks 0 and {rank}. Give all the same files.")


def _weights_differ(one: BaseModelVersion | None, other: BaseModelVersion | None) -> bool:
    if not one or not other or bool(one.revision) != bool(other.revision):
        return False  # a folder's files cannot be compared with a commit on the hub
    return bool(what_changed(one, other))
