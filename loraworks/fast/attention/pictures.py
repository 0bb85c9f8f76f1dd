"""Gemma 3's attention within a picture, where each token also sees the picture's later ones.

No kernel has that mask. So a causal kernel runs first, and the pictures' rows are then computed again.
"""

import torch
from torch import Tensor

from loraworks.fast.attention.kernel import AttentionOptions
from loraworks.fast.packing import PackedBatch


def with_whole_pictures(
    causal: Tensor, q: Tensor, k: Tensor, v: Tensor, packed: PackedBatch, options: AttentionOptions
) -> Tensor:
    """Replace the pictures' rows of a kernel's result. Every tensor is [tokens, heads, width]."""
    attended, group = [], q.shape[1] // k.shape[1]
    for rows, keys in packed.pictures:
        own, mask = q.index_select(0, rows).transpose(0, 1), None
        if options.window:
            positions = torch.arange(len(keys), device=q.device)
            mask = positions > positions[-len(rows) :, None] - options.window
        key, value = (
            each.index_select(0, keys).transpose(0, 1).repeat_interleave(group, 0)[None] for each in (k, v)
        )
        out = torch.nn.functional.scaled_dot_product_attention(
            own[None], key, value, mask, scale=options.scale
        )
        attended.append(out[0].transpose(0, 1))
    rows = torch.cat([rows for rows, _ in packed.pictures])
    return causal.index_copy(0, rows, torch.cat(attended).to(causal.dtype))
