"""Adapter dropout whose masks depend on the seed, the step, the example and the module alone.

So they are the same however a step is split, on a resumed run, and when a layer is recomputed.
"""

import hashlib
from dataclasses import dataclass, field

import torch
from peft.tuners.lora import LoraLayer

from loraworks.errors import SpecError
from loraworks.models.adapter import ADAPTER_NAME


@dataclass
class CurrentPass:
    """Where each example's tokens are among the rows that the model sees."""

    seed: int
    drops: bool = False  # whether the adapter has any dropout
    step: int | None = None  # None turns dropout off
    rows: int = 0
    places: list[tuple[int, int, int]] = field(default_factory=list)  # example number, first row, length

    def start(self, step: int | None, rows: int, places: list[tuple[int, int, int]]) -> None:
        self.step, self.rows, self.places = step, rows, places


class SeededDropout(torch.nn.Module):
    def __init__(self, share: float, name: str, current: CurrentPass) -> None:
        super().__init__()
        self._share, self._name, self._current = share, name, current

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        current, width = self._current, x.shape[-1]
        if current.step is None:
            return x
        if x.numel() != current.rows * width:
            raise SpecError(
                f"dropout cannot be used on {self._name}, which sees only some of the tokens. Set dropout=0, "
                "or leave that module out of target_modules.",
                "dropout",
            )
        keep = torch.zeros(current.rows, width, dtype=torch.bool, device=x.device)
        generator = torch.Generator(x.device)
        for number, first, length in current.places:
            key = f"{current.seed}/{current.step}/{number}/{self._name}".encode()
            generator.manual_seed(int.from_bytes(hashlib.blake2b(key, digest_size=7).digest()))
            keep[first : first + length] = (
                torch.rand(length, width, generator=generator, device=x.device) >= self._share
            )
        return x * keep.view(x.shape) / (1 - self._share)


def seed_dropout(model: torch.nn.Module, share: float, current: CurrentPass) -> None:
    current.drops = share > 0
    for name, module in list(model.named_modules()) if share else ():
        if isinstance(module, LoraLayer):
            module.lora_dropout[ADAPTER_NAME] = SeededDropout(share, name, current)
