"""The two ways from examples to their summed next-token loss."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from loraworks.data.building import IGNORED
from loraworks.data.prepare import Example
from loraworks.fast import attention
from loraworks.fast.lora import set_fused
from loraworks.fast.loss import Head
from loraworks.fast.mlp import set_fused_mlps
from loraworks.fast.norms import set_lean_norms
from loraworks.fast.packing import pack, row_count
from loraworks.fast.rotary import set_fused_rotary
from loraworks.models.base import layers_of
from loraworks.models.dropout import CurrentPass


class PlainPath:
    """Padded rows through the PEFT model, as a hand-written script would do it."""

    def __init__(self, model: Any, current: CurrentPass, dtype: torch.dtype) -> None:
        self.model, self._current, self._dtype = model, current, dtype
        self._attention = model.config._attn_implementation

    def activate(self) -> None:
        set_fused(self.model, False)
        set_fused_mlps(self.model, False)
        set_lean_norms(self.model, False)
        set_fused_rotary(self.model, False)
        self.model.get_base_model().set_attn_implementation(self._attention)

    def cost(self, examples: Sequence[Example]) -> int:
        return len(examples) * max(len(e.ids) for e in examples)

    def summed_loss(self, examples: Sequence[Example], step: int | None) -> torch.Tensor:
        width, device = max(len(e.ids) for e in examples), self.model.device
        places = [(e.number, row * width, len(e.ids)) for row, e in enumerate(examples)]
        self._current.start(step, width * len(examples), places)

        def padded(rows: list[np.ndarray], value: int) -> torch.Tensor:
            return torch.from_numpy(
                np.stack([np.pad(r, (0, width - len(r)), constant_values=value) for r in rows])
            ).to(device)

        ids, labels = padded([e.ids for e in examples], 0), padded([e.labels for e in examples], IGNORED)
        mask = padded([np.ones_like(e.ids) for e in examples], 0)
        with nullcontext() if self._dtype == torch.float32 else torch.autocast(device.type, self._dtype):
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"
        )


class FastPath:
    """Examples end to end in one row, fused adapters, and the head on trained tokens only."""

    def __init__(self, model: Any, current: CurrentPass) -> None:
        self.model, self._current = model, current
        self._base = model.get_base_model()
        self._head = Head.of(self._base)
        self._share = not model.active_peft_config.lora_dropout  # which gives each adapter its own input
        self._read = torch.empty(0)
        self.one_kernel = attention.has_one_kernel(self._base)

    def activate(self) -> None:
        attention.register()
        self._base.set_attn_implementation(attention.NAME)
        if self._base.config._attn_implementation != attention.NAME:
            raise attention.Unsupported("its attention cannot be replaced")
        set_fused(self.model, True, together=self._share)
        last = next(reversed(layers_of(self._base)), None)
        set_fused_mlps(self.model, self._share, last, lambda: self._read)
        set_lean_norms(self.model, True)
        set_fused_rotary(self.model, True)

    def cost(self, examples: Sequence[Example]) -> int:
        return row_count(examples, self._share)

    def summed_loss(self, examples: Sequence[Example], step: int | None) -> torch.Tensor:
        packed = pack(examples, self._share, self.model.device)
        self._read = packed.read
        self._current.start(
            step, len(packed.ids), [(s.number, s.start, s.end - s.start) for s in packed.segments]
        )
        output = self._base.base_model(
            input_ids=packed.ids[None],
            position_ids=packed.positions[None],
            # With no mask, transformers looks for packed examples, and waits for the device to do so.
            attention_mask=torch.ones_like(packed.ids)[None],
            use_cache=False,
            segments=packed.segments,
            bounds=packed.bounds if self.one_kernel else None,
        )
        return self._head.summed_loss(
            output.last_hidden_state[0].index_select(0, packed.predicting), packed.targets
        )
