"""A job whose model is in memory: its plan, and the compiling that the plan asks for."""

import logging
import time
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from loraworks.engine.task import Choice, Task
from loraworks.fast.compiling import compile_kernels, native_library
from loraworks.memory.meters import Meter
from loraworks.memory.tuner import Plan, Tuner
from loraworks.models.devices import device_name

if TYPE_CHECKING:
    from loraworks.run.setup import Setup

log = logging.getLogger(__name__)

_COMPILE_FROM_SECONDS = 900  # torch.compile takes half a minute the first time
_REHEARSED_TOKENS = 96


@dataclass(frozen=True)
class Loaded:
    setup: "Setup"
    task: Task
    meter: Meter
    fast_path: Choice
    parameters_per_rank: list[int]

    def measure_plan(self, memory_kills: int = 0) -> Plan:
        setup, order = self.setup, self.setup.order
        sizes = order.per_step, order.total_steps, setup.recipe.mean_length
        plan = Tuner(setup.spec, self.task, self.meter, setup.ranks, *sizes).plan(memory_kills)
        return replace(plan, compiled=self._compiles(plan))

    def _compiles(self, plan: Plan) -> bool:
        if self.setup.device.type == "cpu":
            return native_library(self.task.dtype) is not None
        long = self.setup.spec.compile is True or plan.expected_seconds > _COMPILE_FROM_SECONDS
        return long and self.task.gains_from_compiling and self.fast_path.used

    def compiled(self, plan: Plan) -> Plan:
        """The plan, with the kernels compiled if it asks for that and it can be done. A CPU's are already."""
        if self.setup.spec.compile is True and not self.fast_path.used:
            self.setup.note_uncompiled("they need the fast path")
        if not plan.compiled or self.setup.device.type == "cpu":
            return plan
        task, started = self.task, time.monotonic()
        piece = [task.shortened(example, _REHEARSED_TOKENS) for example in task.longest(2)]

        def rehearse() -> None:
            torch.autograd.grad(task.rehearsed(piece), list(task.parameters.values()), allow_unused=True)

        fault = compile_kernels(rehearse)
        self.meter.release()
        self.setup.note_uncompiled(fault)
        if not fault:
            log.info("Compiled the kernels in %.0f s.", time.monotonic() - started)
        return replace(plan, compiled=not fault)

    def conditions(self, memory_kills: int) -> list[Any]:
        """A stored plan holds for as long as these do."""
        spec = self.setup.spec
        settings = (
            spec.mixed_precision,
            spec.memory_limit,
            spec.micro_batch_tokens,
            spec.use_gradient_checkpointing,
            spec.compile,
        )
        ranks = self.setup.ranks
        devices = ranks.gather(device_name(self.setup.device))
        return [
            *devices,
            self.setup.parallelism,
            self.fast_path.used,
            all(ranks.gather(native_library(self.task.dtype) is not None)),
            memory_kills,
            *ranks.from_first(lambda: settings),
        ]

    def describe(self, plan: Plan) -> dict[str, Any]:
        return {
            "fits": True,
            **asdict(plan),
            "gradient_checkpointing": plan.checkpointed_layers > 0,
            **self.setup.describe(),
            "parameters_per_rank": self.parameters_per_rank,
            "fast_path": asdict(self.fast_path),
        }
