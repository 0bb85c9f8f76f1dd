"""The interface between the training loop and what it trains.

An example is whatever `Batching.examples` returns. The engine never looks inside one. It knows each by its
number, which is its index among all the training and held-out examples.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.sampling import Sampler
from loraworks.formats.plan import FastPathReport, MemorySavings
from loraworks.formats.report import ExportedStep, TaskResult
from loraworks.formats.stored import Metrics
from loraworks.ipc.progress import ProgressReporter
from loraworks.memory.activations import Activations

Sums = dict[str, torch.Tensor]  # by name, each summed over some examples
# Runs a function on each micro-batch of the numbered examples, without gradients, and adds up the results.
SumOverExamples = Callable[[Sequence[int], Callable[[list[Any]], Sums]], Sums]


class Batching(ABC):
    """Fetches examples by their numbers, and says what it costs to put them in one micro-batch."""

    max_tokens = math.inf  # the largest micro-batch that leaves each example's loss unchanged

    @abstractmethod
    def examples(self, numbers: Sequence[int]) -> list[Any]: ...

    @abstractmethod
    def longest(self, count: int) -> list[Any]:
        """Return the training examples that take most memory, the longest first."""

    @abstractmethod
    def length(self, example: Any) -> int:
        """Return an example's length in tokens."""

    def step_examples(self, numbers: Sequence[int], step: int) -> list[Any]:
        """Return a step's examples, with any that the task adds to them."""
        return self.examples(numbers)

    def cost(self, examples: Sequence[Any]) -> int:
        """Return the tokens that go through the model in one micro-batch of these, padding included."""
        return sum(map(self.length, examples))

    def groups(self, examples: Sequence[Any]) -> list[list[Any]]:
        """Divide the examples into groups that must not share a micro-batch."""
        return [list(examples)]

    def bundles(self, examples: Sequence[Any]) -> list[list[Any]]:
        """Divide the examples into bundles that share work, and so are best given to one rank."""
        return [[example] for example in examples]

    def shortened(self, example: Any, length: int) -> Any:
        """Cut an example to this length for a memory probe, if it can be cut."""
        return example


class Loss(ABC):
    """Computes a step's loss, which is a weighted total of named terms.

    Each term is a sum over examples, divided by a count that is known before the step starts. So the way in
    which a step is split into micro-batches cannot change its loss or its gradient.
    """

    weights: dict[str, float]  # of each term

    @abstractmethod
    def counts(self, examples: Sequence[Any]) -> dict[str, int]:
        """Return what each term's sum over these examples is to be divided by."""

    @abstractmethod
    def sums(self, examples: Sequence[Any], step: int | None) -> Sums:
        """Run one micro-batch forward; return each term's sum, and any other sums that `metrics` needs.

        `step` seeds whatever is random. It is None during evaluation.
        """

    def learns_from(self, example: Any) -> bool:
        """Say whether an example can add to a step's sums. One that cannot is counted, but is not run."""
        return True

    def metrics(self, sums: Sums, counts: Mapping[str, int], held_out: bool) -> Metrics:
        """Return what is logged beside the total loss."""
        return {f"loss/{name}": float(sums[name]) / counts[name] for name in self.weights if counts[name]}

    def probe_loss(self, examples: Sequence[Any]) -> torch.Tensor:
        """Return a loss whose backward pass takes the memory and time of a real one."""
        sums = self.sums(examples, step=0)
        return torch.stack([sums[name] for name in self.weights]).sum()

    def precompute(
        self, numbers: Callable[[], Sequence[int]], sum_over: SumOverExamples, restored: Sums
    ) -> Sums:
        """Compute what depends on the initial weights, such as DPO's reference log-probabilities.

        `numbers()` lists the run's examples. Checkpoints store the result, and a resumed run gets it
        back as `restored`.
        """
        return {}

    def survey(self, numbers: Sequence[int], sum_over: SumOverExamples) -> None:  # noqa: B027
        """Compute what each example's loss needs from all the others, such as KTO's KL term.

        It is called with all of a step's or an evaluation's examples, before `sums` is called on any.
        """

    def unchanged_weights(self) -> AbstractContextManager[None]:
        """Return a context in which no weight changes, so that micro-batches can share casts of them."""
        return nullcontext()


class ActivationMemory:
    """Estimates and lowers a micro-batch's activation memory. This base class can do neither."""

    layers = 0  # that can be checkpointed

    def estimate(self, examples: Sequence[Any], *, traced: bool, tiled: bool = False) -> Activations:
        """Estimate one micro-batch.

        With `traced`, the model is run on meta tensors, which takes a second. Without it, a formula gives
        an estimate that is on the high side. `tiled` assumes the tiled MLP.
        """
        return Activations(0, 0, 0, 0, traced=False)

    def apply(self, savings: MemorySavings) -> None:
        """Run all later micro-batches with these savings, and no others."""

    def further_savings(self, examples: Sequence[Any]) -> list[MemorySavings]:
        """Return what to try, in order, if these examples do not fit with every layer checkpointed."""
        return []


class ParameterGroup(NamedTuple):
    name: str  # under which its gradient norm is logged
    rate_multiplier: float = 1.0  # its learning rate, as a multiple of `learning_rate`


@dataclass(frozen=True, kw_only=True)
class Task:
    """A loaded model, with its batching, its loss and its export. A `TaskBuilder` makes it."""

    model: torch.nn.Module
    dtype: torch.dtype
    parameters: dict[str, torch.nn.Parameter]  # those that are trained
    group_of: Callable[[str], ParameterGroup] = lambda name: ParameterGroup("model")
    buffers: Callable[[], dict[str, torch.Tensor]] = dict  # what training changes beside the parameters
    # Renames the tensors of a checkpoint that an earlier version wrote, and drops those no longer trained.
    upgrade_checkpoint: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]] = dict

    batching: Batching
    loss: Loss
    memory: ActivationMemory = field(default_factory=ActivationMemory)
    # If the model learns from its own answers, this makes each step's examples from the numbered prompts.
    sampler: Sampler | None = None

    # Compares the fast path with the plain one, and turns it on if they agree.
    choose_path: Callable[[MemoryMeter, Ranks], FastPathReport]
    # Fits weights to the data before step 1, after the first evaluation. A resumed run has them already.
    initialize: Callable[[SumOverExamples, Ranks], None] | None = None
    # Called as `sample(step, folder, check_stop)` to save a step's samples. Only rank 0 gets the folder.
    sample: Callable[[int, Path | None, Callable[[], None]], None] | None = None
    # Writes the result into a folder, and loads it back to check it. The model is of no use afterwards.
    export: Callable[[ExportedStep, Path, ProgressReporter], TaskResult]

    notes: list[str] = field(default_factory=list)  # warnings for the report, which are added as the run goes

    def trained_tensors(self) -> dict[str, torch.Tensor]:
        return {**self.parameters, **self.buffers()}
