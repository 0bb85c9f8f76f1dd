"""The attention function that the fast path registers with transformers' `AttentionInterface`.

tests/fast/test_path.py compares it with the plain path, on inputs that reach sliding windows and soft caps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from loraworks.fast.attention.kernel import AttentionKernel, AttentionOptions
from loraworks.fast.attention.pictures import with_whole_pictures
from loraworks.fast.packing import PackedBatch, in_chunks
from loraworks.fast.patches import Patches

NAME = "loraworks_packed"


class Unsupported(Exception):
    """The model asks for something that the fast path would get wrong. The message is a clause."""


@dataclass(frozen=True)
class _MaskPattern:
    """Stands in for a layer's attention mask. Its fields are those of `AttentionOptions`."""

    causal: bool = True
    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> "_MaskPattern":
        """Allow the slice that keeps every query, which Gemma 4 takes of its masks."""
        if not all(isinstance(part, slice) and not part.start and part.stop is None for part in index):
            raise Unsupported("it uses only a part of its attention mask")
        return self


class Dispatcher:
    """Gives each layer the first kernel that supports it, and records which kernels ran and which did not."""

    def __init__(self, kernels: Sequence[AttentionKernel]) -> None:
        self._kernels = kernels
        self.ran: dict[str, None] = {}
        self.unsupported: dict[str, str] = {}  # the reason, by the kernel's name
        self.has_windows = False
        self.forced_window: int | None = None  # replaces every sliding window, so that a check can reach it

    def __call__(
        self, packed: PackedBatch, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        if not options.causal and packed.shares_rows:
            raise Unsupported("its attention is not causal")
        if options.window:
            self.has_windows, window = True, self.forced_window or options.window
            options = replace(options, window=window if window < packed.longest else None)
        if options.chunk and options.chunk < packed.longest:
            packed = packed.derived(in_chunks, options.chunk)
        for kernel in self._kernels:
            if not (reason := kernel.unsupported_reason(q, k, v, options)):
                self.ran[kernel.name] = None
                attended = kernel(q, k, v, packed, options)
                return (
                    with_whole_pictures(attended, q, k, v, packed, options) if packed.pictures else attended
                )
            self.unsupported[kernel.name] = reason
        raise Unsupported("no attention kernel suits it")


def install(patches: Patches) -> None:
    """Make the model's attention layers call the `packed_attention` that its forward pass is given."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask_pattern)
    patches.set_attention(NAME)


def _mask_pattern(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **others: Any
) -> _MaskPattern:
    """Tell which of transformers' kinds of mask is asked for, from the arguments that each passes."""
    if use_vmap:
        raise Unsupported("its attention mask follows a rule of its own")
    if "allow_is_bidirectional_skip" in others:  # there, `local_size` is the largest distance that is seen
        return _MaskPattern(causal=False, window=None if local_size is None else local_size + 1)
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        if local_size == getattr(config, "sliding_window", None):
            raise Unsupported("its chunked attention cannot be told from its sliding window")
        return _MaskPattern(chunk=local_size)
    return _MaskPattern(window=local_size)


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,  # [1, key heads, tokens, width]
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    packed_attention: Callable[..., Tensor] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:  # [1, tokens, heads, width]
    if packed_attention is None or not isinstance(attention_mask, _MaskPattern):
        raise Unsupported("its attention cannot be told where examples end")
    for name, extra in others.items():
        if isinstance(extra, Tensor) and name not in ("position_ids", "cache_position"):
            raise Unsupported(f"its attention takes {name}")
    # fp32 angles or norms may have widened the queries and keys. Unlike `[0]`, `squeeze` has a free backward.
    q, k, v = (each.to(value.dtype).squeeze(0).transpose(0, 1) for each in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, softcap=softcap or None, sinks=s_aux, **vars(attention_mask))
    return packed_attention(q, k, v, options).unsqueeze(0), None
