"""The task that trains a caller's own `nn.Module`, with their own loss terms."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from loraworks.data.sampling.order import ExampleOrder, resolve_batch_size, seeded_hash
from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.task import ActivationMemory, Batching, Loss, Sums, Task
from loraworks.errors import DataError, SpecError, TrainingError
from loraworks.formats import outputs
from loraworks.formats.plan import FastPathReport
from loraworks.formats.report import TaskResult
from loraworks.memory.activations import Activations
from loraworks.memory.parameters import ParameterCounts
from loraworks.spec import ResolvedSpec, Spec, Tag
from loraworks.tasks.builder import TaskBuilder
from loraworks.tasks.defaults import batch_size_for, fixed_defaults, with_defaults

FORMAT = 1


@dataclass(frozen=True)
class ModuleInputs:
    """The arguments of `train_module`."""

    module: torch.nn.Module
    losses: Callable[[Any, list[Any]], Mapping[str, torch.Tensor]]
    weights: Mapping[str, float]
    counts: Callable[[list[Any]], Mapping[str, int]] | None
    examples: Sequence[Any]
    held_out: Sequence[Any]

    def spec(self, settings: Mapping[str, Any]) -> Spec:
        for name in settings:
            if name in Spec.model_fields and name not in Spec.fields_with(Tag.MODULE):
                raise SpecError(f"{name} does not apply to a module of your own. Leave it out.", name)
        own = {"base_model": type(self.module).__qualname__, "dataset_name": "examples", "method": "full"}
        return Spec.parse({"mixed_precision": "no", **settings, **own, "fast_path": False})

    def by_number(self, numbers: Sequence[int]) -> list[Any]:
        """Return the caller's examples. The held-out ones are numbered after the others."""
        count = len(self.examples)
        return [self.examples[n] if n < count else self.held_out[n - count] for n in numbers]


class ModuleTaskBuilder(TaskBuilder):
    def __init__(self, inputs: ModuleInputs, spec: Spec) -> None:
        self._inputs, self.notes, self.mean_length = inputs, [], 1
        self.parameter_counts = ParameterCounts.of(inputs.module)
        self.training_examples = count = len(inputs.examples)
        if not count:
            raise DataError("examples is empty. Give at least one.", "examples")
        if not self.parameter_counts.trained:
            raise SpecError("The module has no parameter that requires a gradient. Unfreeze some.", "module")
        if not inputs.weights:
            raise SpecError('weights is empty. Name each loss term in it, as in {"mse": 1.0}.', "weights")
        self.held_out = list(range(count, count + len(inputs.held_out)))
        batch_size = batch_size_for(count, resolve_batch_size(spec, count))
        defaults = [batch_size, *fixed_defaults("It is the default for a module of your own.")]
        self.spec, self.auto_settings = with_defaults(spec, defaults)
        self.order = ExampleOrder(self.spec, [np.arange(count)])
        self.data_report = {"train_sequences": count, "held_out_sequences": len(self.held_out)}
        known_by = count, len(self.held_out), sorted(inputs.weights.items())
        self.fingerprint = hashlib.sha256(repr(known_by).encode()).hexdigest()[:32]

    def longest_activations(
        self, spec: Spec, dtype: torch.dtype, tiled: bool = False
    ) -> tuple[Activations, int]:
        return ActivationMemory().estimate([], traced=False), 1

    def load(
        self, spec: ResolvedSpec, dtype: torch.dtype, meter: MemoryMeter, sharded_over: Ranks | None
    ) -> Task:
        module = self._inputs.module.to(meter.device)
        return Task(
            model=module,
            dtype=dtype,
            parameters={name: p for name, p in module.named_parameters() if p.requires_grad},
            buffers=lambda: dict(module.named_buffers()),
            batching=_ModuleBatching(self.training_examples),
            loss=_ModuleLoss(self._inputs, spec.seed, dtype, meter.device),
            choose_path=lambda meter, ranks: FastPathReport(False, "A module of your own runs its own code."),
            export=lambda exported, folder, progress: _export(module, folder),
        )


class _ModuleBatching(Batching):
    """An example is its number, and counts as one token."""

    def __init__(self, count: int) -> None:
        self._count = count

    def examples(self, numbers: Sequence[int]) -> list[int]:
        return list(numbers)

    def longest(self, count: int) -> list[int]:
        return list(range(min(count, self._count)))

    def length(self, example: int) -> int:
        return 1


class _ModuleLoss(Loss):
    def __init__(self, inputs: ModuleInputs, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self._inputs, self._seed, self._dtype, self._device = inputs, seed, dtype, device
        self.weights = dict(inputs.weights)
        self._initial_buffers = {name: buffer.clone() for name, buffer in inputs.module.named_buffers()}

    def precompute(self, *ignored: Any) -> Sums:
        """Put back the buffers, such as batch norm's statistics, which the tuner's probes have changed."""
        for name, buffer in self._inputs.module.named_buffers():
            buffer.copy_(self._initial_buffers.pop(name))
        return {}

    def counts(self, examples: Sequence[int]) -> dict[str, int]:
        counted = self._inputs.counts(self._inputs.by_number(examples)) if self._inputs.counts else {}
        return {name: int(counted.get(name, len(examples))) for name in self.weights}

    def sums(self, examples: Sequence[int], step: int | None) -> Sums:
        self._inputs.module.train(step is not None)
        torch.manual_seed(int(seeded_hash(np.array(examples[:1]), self._seed, step or 0)[0]))
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            sums = dict(self._inputs.losses(self._inputs.module, self._inputs.by_number(examples)))
        are_scalars = all(torch.is_tensor(value) and value.ndim == 0 for value in sums.values())
        if sums.keys() != self.weights.keys() or not are_scalars:
            raise SpecError(
                f"losses gave {', '.join(map(str, sums)) or 'nothing'}, but should give one summed tensor, "
                f"with no dimensions, for each name in weights: {', '.join(self.weights)}.",
                "losses",
            )
        return {name: value.float() for name, value in sums.items()}

    def probe_loss(self, examples: Sequence[int]) -> torch.Tensor:
        return super().probe_loss([*examples] * (2 if len(examples) == 1 else 1))  # batch norm refuses one


def _export(module: torch.nn.Module, folder: Path) -> TaskResult:
    module.eval()
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in (trained | dict(module.named_buffers())).items()
    }
    with outputs.published(folder / outputs.MODULE_WEIGHTS) as path:
        save_file(tensors, path, {"format": "pt", "format_version": str(FORMAT)})
        if not all(tensors[name].equal(back) for name, back in load_file(path).items()):
            raise TrainingError("The weights were not published: some are NaN. Lower learning_rate.")
    return TaskResult(export_check={"passed": True, "tensors": len(tensors)})
