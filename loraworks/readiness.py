"""From a spec to a job that is ready for its first step: data, model, path and plan."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from loraworks.data.order import Order
from loraworks.data.prepare import Prepared, prepare
from loraworks.data.reading import refuse_preferences
from loraworks.data.report import data_report
from loraworks.data.sources import Uploads
from loraworks.engine.reporting import Tracker
from loraworks.errors import SpecError
from loraworks.export.samples import encode_prompts
from loraworks.fast.check import Choice
from loraworks.memory.exhaustion import unless_out_of_memory
from loraworks.memory.meters import Meter, meter_for
from loraworks.memory.shortfall import Shortfall, shortfall
from loraworks.memory.tuner import Plan, Tuner
from loraworks.models.adapter import attach_adapter, check_targets
from loraworks.models.base import load_base, skeleton
from loraworks.models.devices import (
    PRECISIONS,
    choose_device,
    choose_precision,
    device_name,
    process_settings,
)
from loraworks.models.vocabulary import load_vocabulary
from loraworks.sizes import MIB, format_size
from loraworks.spec import Spec
from loraworks.tasks.causal_lm import CausalLanguageModelling, rough_pass_bytes

log = logging.getLogger(__name__)


class Setup:
    """What is known before any weight is loaded. Faults in the spec and the data show here."""

    def __init__(self, spec: Spec, uploads: Uploads, tracker: Tracker) -> None:
        self.asked, self._tracker = spec, tracker
        tracker.update(phase="preparing")
        self.device = choose_device(spec)
        vocabulary = load_vocabulary(spec.base_model)
        empty = skeleton(spec.base_model, vocabulary.config)
        check_targets(spec, empty)
        with torch.random.fork_rng([]):
            self.trainable_parameters, self.total_parameters = attach_adapter(
                spec, empty, []
            ).get_nb_trainable_parameters()

        self.data = prepare(spec, vocabulary, uploads)
        _check_trainable(spec, self.data)
        encode_prompts(spec, self.data)
        self.data_report = data_report(self.data)
        self.order = _order(spec, self.data)
        self.spec = self._settled()
        self.dtype = PRECISIONS[self.spec.mixed_precision]
        self.notes: list[str] = list(self.data_report["notes"])
        if spec.max_steps and spec.num_epochs != Spec.model_fields["num_epochs"].default:
            self.notes.append(
                f"max_steps is set, so the run has {spec.max_steps} steps whatever num_epochs says."
            )
        if spec.warmup_steps >= self.order.total_steps:
            self.notes.append(
                "warmup_steps is not below the number of steps, so the rate never reaches its peak."
            )
        if spec.eval_steps != "auto" and not len(self.data.held_out):
            self.notes.append("eval_steps is set, but there is no held-out data to evaluate.")
        tracker.update(total_steps=self.order.total_steps)

    def _settled(self) -> Spec:
        order, held_out = self.order, len(self.data.held_out)
        # An evaluation costs about a third of training on as many examples, so this keeps it near a tenth.
        eval_steps = max(math.ceil(order.total_steps / 5), math.ceil(3 * held_out / order.per_step))
        return self.asked.model_copy(
            update={
                "batch_size": order.batch_size,
                "max_seq_length": self.data_report["max_seq_length"],
                "block_size": self.data_report["block_size"],
                "eval_steps": eval_steps if self.asked.eval_steps == "auto" else self.asked.eval_steps,
                "device": self.device.type,
                "mixed_precision": choose_precision(self.asked, self.device),
            }
        )

    @contextmanager
    def loaded(self) -> Iterator["Loaded"]:
        for note in self.notes:
            log.warning("%s", note)
        log.info(
            "%d sequences to train on and %d held out; %d steps of %d, on %s in %s.",
            *(len(self.data.train), len(self.data.held_out), self.order.total_steps, self.order.per_step),
            *(device_name(self.device), str(self.dtype).removeprefix("torch.")),
        )
        with process_settings(self.spec, self.device), closing(meter_for(self.device, self.spec)) as meter:
            self.meter = meter
            self._tracker.update(phase="loading")
            weights, before = self._weight_bytes(), meter.used()
            fits = before + weights <= meter.budget
            if not fits or not (loaded := unless_out_of_memory(lambda: self._load(meter))):
                raise self._no_room(meter, before, weights)
            yield loaded

    def _load(self, meter: Meter) -> "Loaded":
        spec, data = self.spec, self.data
        base = meter.capped(
            lambda: load_base(spec.base_model, data.vocabulary.config, self.device, self.dtype)
        )
        task = meter.capped(lambda: CausalLanguageModelling(spec, data, base, self.dtype))
        self.trainable_parameters, self.total_parameters = task.model.get_nb_trainable_parameters()
        meter.release()
        self._tracker.update(phase="checking")

        if not (choice := unless_out_of_memory(lambda: meter.capped(task.choose_path))):
            meter.economise()
            meter.release()
            task.set_checkpointing(True)
            choice = meter.capped(task.choose_path)
        meter.release()
        self.notes += task.notes
        for note in task.notes:
            log.warning("%s", note)
        if self.spec.fast_path and not choice.used:
            log.warning("%s Training falls back to the plain path.", choice.reason)
        elif choice.used:
            log.info("%s", choice.reason)
        return Loaded(self, task, meter, choice)

    def _weight_bytes(self) -> int:
        """The base, and the adapter in fp32 with its gradients and optimiser state."""
        frozen = self.total_parameters - self.trainable_parameters
        return frozen * self.dtype.itemsize + self.trainable_parameters * (
            10 if self.spec.use_8bit_optimizer else 16
        )

    def _no_room(self, meter: Meter, before: int, weights: int) -> Shortfall:
        spec, longest = self.spec, int(self.data.lengths.max())
        checkpointing = spec.use_gradient_checkpointing is not False
        activations = rough_pass_bytes(
            self.data.vocabulary.config, self.dtype, longest, checkpointing, spec.fast_path
        )
        runtime = before + 256 * MIB  # kernels, their caches and the check of the fast path are yet to come
        why = (
            f"({format_size(weights)} for weights and optimiser, {format_size(runtime)} for the runtime, "
            "and an "
            f"estimated {format_size(activations)} for its longest example)"
        )
        fixes = ["lower rank or max_seq_length"] if before + weights <= meter.budget else []
        return shortfall(
            spec, meter, runtime + weights + activations, why, fixes, fp32=self.dtype == torch.float32
        )

    def describe(self) -> dict[str, Any]:
        return {
            "device": device_name(self.device),
            "mixed_precision": self.spec.mixed_precision,
            "memory_budget_bytes": self.meter.budget,
            "examples_per_step": self.order.per_step,
            "total_steps": self.order.total_steps,
            "trainable_parameters": self.trainable_parameters,
            "total_parameters": self.total_parameters,
        }


@dataclass(frozen=True)
class Loaded:
    setup: Setup
    task: CausalLanguageModelling
    meter: Meter
    fast_path: Choice

    def measure_plan(self, memory_kills: int = 0) -> Plan:
        setup, order = self.setup, self.setup.order
        tokens = int(setup.data.lengths[setup.data.train].mean() * order.per_step * order.total_steps)
        return Tuner(setup.spec, self.task, self.meter, order.per_step, tokens).plan(memory_kills)

    def conditions(self, memory_kills: int) -> list[Any]:
        """A stored plan holds for as long as these do."""
        spec = self.setup.spec
        settings = (
            spec.mixed_precision,
            spec.memory_limit,
            spec.micro_batch_tokens,
            spec.use_gradient_checkpointing,
        )
        return [device_name(self.setup.device), self.fast_path.used, memory_kills, *settings]

    def describe(self, plan: Plan) -> dict[str, Any]:
        return {"fits": True, **asdict(plan), **self.setup.describe(), "fast_path": asdict(self.fast_path)}


def _check_trainable(spec: Spec, data: Prepared) -> None:
    for part in data.parts:
        refuse_preferences(part.name, part.tokens.summary["shapes"])
    if spec.load_best_model_at_end and not len(data.held_out):
        raise SpecError(
            "load_best_model_at_end needs held-out data, and there are too few examples for a split. Set "
            "eval_fraction or eval_dataset_path.",
            "load_best_model_at_end",
        )


def _order(spec: Spec, data: Prepared) -> Order:
    count = len(spec.training_datasets())
    parts = np.split(data.train, np.searchsorted(data.train, data.starts[1:count]))
    if not spec.curriculum:
        return Order(spec, parts)
    return Order(
        spec, parts, data.column("difficulty") if spec.curriculum.difficulty_column else data.lengths
    )
