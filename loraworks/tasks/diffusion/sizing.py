"""What a pass through a UNet takes, found on tensors that have shapes and no data."""

import math
from functools import cached_property
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from loraworks.data.images.buckets import Fit
from loraworks.fast.lora import set_fused
from loraworks.memory.activations import Activations, AsFlash, Tally
from loraworks.memory.census import Census
from loraworks.models.diffusion.adapter import attach_adapters, trained_parts
from loraworks.models.diffusion.denoiser import LAYERS, Text, checkpoint_layers, encode_text, framing, predict
from loraworks.models.diffusion.layout import Layout
from loraworks.models.diffusion.parts import skeleton
from loraworks.spec import Spec

# Numbers kept for each of a transformer block's, where a trace gives about half as many.
_GENEROUSLY = 120


class Sizing:
    """A token is one position of a latent, so a 512x512 picture has 4,096. `fit` is the largest picture."""

    def __init__(self, spec: Spec, layout: Layout, fit: Fit) -> None:
        self._spec, self._layout, self._fit = spec, layout, fit
        self._traces: dict[torch.dtype, tuple[int, int]] = {}

    def shape(self, fit: Fit) -> tuple[int, int, int]:
        width, height = (side // self._layout.pixels_per_latent for side in fit.bucket)
        return self._layout.configs["unet"].get("in_channels", 4), height, width

    def tokens(self, fit: Fit) -> int:
        return math.prod(self.shape(fit)[1:])

    @cached_property
    def _model(self) -> Any:
        spec, layout = self._spec, self._layout
        model = torch.nn.ModuleDict(
            {p: skeleton(layout, p, torch.float32) for p in trained_parts(spec, layout)}
        )
        with torch.random.fork_rng([]):
            attach_adapters(spec, layout, model)
        set_fused(model, spec.fast_path)
        return model

    def census(self) -> Census:
        parameters = list(self._model.parameters())
        return Census(*(sum(p.numel() for p in parameters if p.requires_grad == on) for on in (False, True)))

    def activations(self, dtype: torch.dtype, tokens: int, *, traced: bool) -> Activations:
        """Every example keeps its own, so a pass takes as much more as it has more tokens."""
        if traced and dtype not in self._traces:
            self._traces[dtype] = self._peak(dtype, 0), self._peak(dtype, LAYERS)
        most, least = self._traces.get(dtype) or (self._generously(dtype),) * 2
        share = tokens / self.tokens(self._fit)
        kept = int(share * max(0, most - least) / (LAYERS - 1))
        return Activations(LAYERS, kept, 0, int(share * least) - kept, dtype in self._traces)

    def flops(self) -> float:
        """For a token, forward and backward."""
        with FlopCounterMode(display=False) as counter:
            self._pass(0)
        return counter.get_total_flops() / self.tokens(self._fit)

    def _generously(self, dtype: torch.dtype) -> int:
        """As if no block were smaller than the first, which has most tokens."""
        widest = self._layout.configs["unet"]["block_out_channels"][0] * max(77, self.tokens(self._fit))
        blocks = sum(name.endswith((".norm1", ".layer_norm1")) for name, _ in self._model.named_modules())
        return _GENEROUSLY * widest * blocks * dtype.itemsize // 4

    def _peak(self, dtype: torch.dtype, checkpointed: int) -> int:
        for parameter in self._model.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.empty_like(parameter)  # beforehand, since the census counts it
            else:
                parameter.data = parameter.data.to(dtype)
        with AsFlash(), Tally() as tally:
            self._pass(checkpointed)
        return tally.peak

    @torch.enable_grad()
    def _pass(self, checkpointed: int) -> None:
        layout, model = self._layout, self._model
        checkpoint_layers(model, checkpointed)
        last = layout.configs[layout.encoders[-1]]
        tokens = last.get("max_position_embeddings", 77)
        with torch.device("meta"):
            noisy, timesteps, ids = (
                torch.empty(1, *self.shape(self._fit)),
                torch.empty(1),
                torch.empty(1, tokens),
            )
            text = Text(
                torch.empty(1, tokens, model["unet"].config.cross_attention_dim),
                torch.empty(1, last.get("projection_dim", 512)),
            )
        if self._spec.train_text_encoder:
            text = encode_text(layout, model, dict.fromkeys(layout.encoders, ids.long()))
        # A tensor's own `backward` would turn `AsFlash` off for the layers that are recomputed.
        torch.autograd.backward(
            predict(layout, model["unet"], noisy, timesteps, text, [framing(self._fit)]).sum()
        )
