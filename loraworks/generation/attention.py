"""Faster attention on a CPU for one new token, in models whose query heads share their keys and values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_SDPA = "sdpa"


@contextmanager
def grouped_queries() -> Iterator[None]:
    """Within this block, models that use PyTorch's attention call `_attend` for it."""
    earlier = ALL_ATTENTION_FUNCTIONS[_SDPA]
    ALL_ATTENTION_FUNCTIONS[_SDPA] = _attend
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS[_SDPA] = earlier


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [rows, heads, new tokens, width]
    key: Tensor,  # [rows, key heads, tokens, width]
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Treat the heads that share a key head as its queries, so that the cache is read once and not by each.

    On a CPU that takes under a third of the time of PyTorch's `enable_gqa`, which transformers uses there.
    tests/generation/test_generator.py compares the result with transformers' own `generate`.
    """
    rows, heads, tokens, width = query.shape
    extras = options.get("softcap"), options.get("position_bias"), options.get("dropout") or None
    is_usual = query.is_cpu and not args and all(each is None for each in extras)
    has_one_mask = attention_mask is None or attention_mask.shape[1:] == (1, 1, key.shape[2])
    if not (tokens == 1 and heads > key.shape[1] and is_usual and has_one_mask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(rows, 1, heads, -1), None
