"""What the engine needs from the thing that it trains."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from loraworks.memory.tracing import Activations


class Task(Protocol):
    """An example is whatever `examples` returns; the engine only passes it back.

    A step's loss is the weighted total of named terms. Each term is a sum over examples, divided
    by a count that is known before the step starts, so no split can change it.
    """

    parameters: dict[str, torch.nn.Parameter]  # those that are trained
    weights: dict[str, float]  # of each term
    dtype: torch.dtype
    layers: int  # that can be checkpointed
    most_tokens: float  # the largest pass that leaves each example's loss unchanged

    def examples(self, numbers: Sequence[int]) -> list[Any]: ...

    def longest(self, count: int) -> list[Any]:
        """The training examples that take most memory, the longest first."""

    def shortened(self, example: Any, length: int) -> Any: ...

    def length(self, example: Any) -> int: ...

    def cost(self, examples: Sequence[Any]) -> int:
        """The tokens that go through the model in one pass over these, padding included."""

    def activations(self, examples: Sequence[Any], *, traced: bool) -> Activations:
        """What a pass would take. Tracing takes a second; without it, the answer is on the generous side."""

    def counts(self, examples: Sequence[Any]) -> dict[str, int]: ...

    def losses(self, examples: Sequence[Any], step: int | None) -> dict[str, torch.Tensor]:
        """Each term's sum. `step` seeds whatever is random, and is None in evaluation."""

    def set_checkpointing(self, layers: int) -> None: ...
