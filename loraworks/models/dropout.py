"""Adapter dropout whose masks depend on the seed, the step, the example and the module alone.

So they are the same however a step is split, on a resumed run, and when a layer is recomputed.
A CPU draws each example's mask from a seeded generator. That would be several launches for each
example on a GPU, so there an element's mask is a hash of its row's key, its module and its column.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

from loraworks.devices.transfers import to_device
from loraworks.errors import SpecError
from loraworks.models.adapter import ADAPTER_NAME
from loraworks.models.base import unwrapped
from loraworks.models.multimodal import ModelParts

# As int32: 2**32 over the golden ratio, and the two factors of MurmurHash3's finaliser.
HASH_STRIDE = 0x9E3779B9 - 2**32
HASH_FACTORS = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32


class DropoutContext:
    """The current step, and where each example's tokens are among the rows of the micro-batch."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.drops = False  # whether the adapter has any dropout
        self.hashed = False  # whether its masks are hashed, as on a GPU, or drawn from a generator
        self.start(None, 0, [])

    def start(self, step: int | None, rows: int, places: list[tuple[int, int, int]]) -> None:
        """Begin a micro-batch. With no `step`, nothing is dropped.

        Each of `places` is an example's number, its first row and its length.
        """
        self.step, self.rows, self.places = step, rows, places
        self._keys: Tensor | None = None

    def row_keys(self, device: torch.device) -> Tensor:
        """Return an int32 for each row, hashed from its example and its position, once a micro-batch."""
        if self._keys is None:
            keys = torch.zeros(self.rows, dtype=torch.int32)
            for number, first, length in self.places:
                positions = torch.arange(length, dtype=torch.int32) * HASH_STRIDE
                keys[first : first + length] = positions + _int32(f"{self.seed}/{self.step}/{number}")
            self._keys = to_device(_mixed(keys).numpy(), device)
        return self._keys


class Masks(NamedTuple):
    """One micro-batch's dropout masks, for the adapters that share an input."""

    rate: float
    salts: Tensor  # [adapters], int32
    rows: Tensor  # a GPU's row keys, [rows] in int32; or a CPU's masks themselves, [rows, adapters, width]

    @property
    def threshold(self) -> int:
        """The lowest hash at which an element is kept."""
        return min(int(self.rate * 2**32), 2**32 - 1) - 2**31

    def kept(self, width: int) -> Tensor:
        """Return the masks as [adapters, rows, width], true where an element is kept."""
        if self.rows.dtype == torch.bool:
            return self.rows.transpose(0, 1)
        columns = torch.arange(width, dtype=torch.int32, device=self.rows.device) * HASH_STRIDE
        return _mixed(_mixed(self.rows ^ self.salts[:, None])[..., None] + columns) >= self.threshold

    def applied_to(self, x: Tensor) -> Tensor:
        return x * self.kept(x.shape[1]) / (1 - self.rate)


class SeededDropout(torch.nn.Module):
    def __init__(self, rate: float, name: str, current: DropoutContext) -> None:
        super().__init__()
        self.rate, self.name, self.current = rate, name, current
        self._alone = SharedInput([self])

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        masks = self._alone.masks(rows)
        return x if masks is None else masks.applied_to(rows).view(x.shape)


class SharedInput:
    """The dropout of one or more adapters that are given the same input."""

    def __init__(self, dropouts: Sequence[SeededDropout]) -> None:
        self._names = [dropout.name for dropout in dropouts]
        self._rate, self._current = dropouts[0].rate, dropouts[0].current
        self._salts: Tensor | None = None

    def masks(self, x: Tensor) -> Masks | None:
        """Return the masks for an input of [rows, width], or None if this micro-batch has no dropout."""
        current = self._current
        if current.step is None:
            return None
        if len(x) != current.rows:
            raise SpecError(
                f"dropout cannot be used on {self._names[0]}, which sees only some of the tokens. Set "
                "dropout=0, or leave that module out of target_modules.",
                "dropout",
            )
        return self.with_rows(current.row_keys(x.device) if current.hashed else self._drawn(x))

    def with_rows(self, rows: Tensor) -> Masks:
        """Rebuild the masks from their `rows`, which an autograd function has saved."""
        if self._salts is None:
            self._salts = to_device(np.array([_int32(name) for name in self._names], np.int32), rows.device)
        return Masks(self._rate, self._salts, rows)

    def _drawn(self, x: Tensor) -> Tensor:
        current, generator = self._current, torch.Generator()
        kept = torch.zeros(len(x), len(self._names), x.shape[1], dtype=torch.bool, device=x.device)
        for index, name in enumerate(() if x.is_meta else self._names):
            for number, first, length in current.places:
                key = f"{current.seed}/{current.step}/{number}/{name}".encode()
                generator.manual_seed(int.from_bytes(hashlib.blake2b(key, digest_size=7).digest()))
                drawn = torch.rand(length, x.shape[1], generator=generator)
                kept[first : first + length, index] = drawn >= self._rate
        return kept


def _int32(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), signed=True)


def _mixed(bits: Tensor) -> Tensor:
    """Apply MurmurHash3's finaliser in int32. The bit masks make the shifts logical ones."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * HASH_FACTORS[0]
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * HASH_FACTORS[1]
    return bits ^ ((bits >> 16) & 0xFFFF)


def seed_dropout(model: PeftModel, rate: float, current: DropoutContext, device_type: str) -> None:
    """Replace PEFT's dropout in each adapted layer with `SeededDropout`."""
    current.drops, current.hashed = rate > 0, device_type != "cpu"
    if not rate:
        return
    parts = ModelParts.of(unwrapped(model))
    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer) and parts.in_tower(name):  # its rows are patches, not tokens
            module.lora_dropout[ADAPTER_NAME] = torch.nn.Identity()
        elif isinstance(module, LoraLayer):
            # The name seeds the masks, and stored runs of some families were seeded with the text-only one.
            module.lora_dropout[ADAPTER_NAME] = SeededDropout(rate, parts.text_only_name(name), current)
