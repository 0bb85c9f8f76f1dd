"""Attention over examples laid end to end, hooked in through transformers' `AttentionInterface`.

tests/fast/test_path.py holds it to the plain path, past the sliding window and the soft-cap.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AttentionMaskInterface

from loraworks.fast.compiling import native_library
from loraworks.fast.native.attention import Attention
from loraworks.fast.packing import Bounds, Segment

NAME = "loraworks_packed"
_QUERY_BLOCK = 128
_MOST_BLOCKS = 16  # each has shapes of its own, and so kernels of its own to make and keep
_KEPT_KEYS = 512


class Unsupported(Exception):
    """The model asks for something that the fast path would get wrong."""


@dataclass(frozen=True)
class Window:
    """Goes where a layer's mask would, and says how far back that layer sees."""

    size: int | None


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window:
    if use_vmap or getattr(config, "attention_chunk_size", None):
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    return Window(local_size)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, width]
    key: torch.Tensor,  # [1, key heads, tokens, width]
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    segments: Sequence[Segment] | None = None,
    bounds: Bounds | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:  # [1, tokens, heads, width]
    if segments is None or not isinstance(attention_mask, Window):
        raise Unsupported("its attention cannot be told where examples end")
    for name, extra in others.items():
        if isinstance(extra, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise Unsupported(f"its attention takes {name}")
    query, key = query.to(value.dtype), key.to(value.dtype)  # fp32 angles or norms may have widened them
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    longest = max(segment.shared + segment.end - segment.start for segment in segments)
    window = attention_mask.size if attention_mask.size and attention_mask.size < longest else None
    if bounds and not softcap:
        q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))  # [tokens, heads, width]
        if (out := _in_one_kernel(q, k, v, bounds, scale, window)) is not None:
            return out[None], None
    # The CPU flash kernel's half-precision backward takes over twice as long as plain matmuls.
    if softcap or window or (query.device.type in ("cpu", "meta") and query.dtype != torch.float32):
        rule = _Rule(segments, scale, window, softcap)
        return _BlockedAttention.apply(query[0], key[0], value[0], rule)[None], None
    attended = []
    for segment, q in zip(segments, query.split([s.end - s.start for s in segments], dim=2), strict=True):
        k, v = key[:, :, segment.rows], value[:, :, segment.rows]
        mask = causal_lower_right(q.shape[2], k.shape[2]) if segment.shared and not q.is_meta else None
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        attended.append(out.transpose(1, 2))
    return torch.cat(attended, dim=1), None


def has_one_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a flash attention of variable lengths runs on this device and type."""
    if device.type == "cuda":
        return dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and native_library(dtype) is not None


def _in_one_kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, at: Bounds, scale: float, window: int | None
) -> torch.Tensor | None:
    if q.is_cuda:
        return _on_cuda(q, k, v, at, scale, window)
    library = None if q.is_meta else native_library(q.dtype)
    suits = (q.is_meta or library) and Attention.suits(q, k, v)
    return Attention(library, at, scale, window)(q, k, v) if suits else None


def _on_cuda(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, at: Bounds, scale: float, window: int | None
) -> Any:
    """Flash attention lines a segment's last query up with its last key, which suits a shared prefix."""
    if at.key_rows is not None:
        k, v = k.index_select(0, at.key_rows), v.index_select(0, at.key_rows)
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    options["enable_gqa"] = q.shape[1] != k.shape[1]
    return varlen.varlen_attn(q, k, v, at.queries, at.keys, at.most_queries, at.most_keys, **options)


@dataclass(frozen=True)
class _Rule:
    segments: Sequence[Segment]
    scale: float
    window: int | None
    softcap: float | None

    def blocks(self, segment: Segment, group: int) -> Iterator[tuple[slice, slice]]:
        """Query rows of the pass, and the positions in the example that they can see.

        The last come first: they are the largest, so the others fit in the memory that they free.
        """
        offset, length = segment.shared - segment.start, segment.end - segment.start
        count = min(_MOST_BLOCKS, -(-length // _QUERY_BLOCK))
        size = -(-length // count)  # equal blocks, so that none is too small to be efficient
        for first in reversed(range(segment.start, segment.end, size)):
            end = min(first + size, segment.end)
            earliest = max(0, first + offset - self.window + 1) if self.window else 0
            yield slice(first * group, end * group), slice(earliest, end + offset)

    def weights(
        self, q: torch.Tensor, k: torch.Tensor, group: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A block's softmax, and the soft-cap's slope at each score. `q` is scaled already."""
        rows, keys = q.shape[1], k.shape[1]
        count = rows // group
        scores = q.contiguous() @ k.contiguous().mT  # or the matmul would copy them, transposing
        slope = None
        if self.softcap:
            slope = 1 - scores.div_(self.softcap).tanh_().square()
            scores *= self.softcap
        scores[:, :, keys - count :] += _future(
            -(-count // _QUERY_BLOCK) * _QUERY_BLOCK, group, q.dtype, q.device
        )[:rows, :count]
        if self.window and keys > self.window:
            positions = torch.arange(keys, device=q.device)
            distance = positions[keys - count :].repeat_interleave(group)[:, None] - positions
            scores.masked_fill_(distance >= self.window, -torch.inf)
        return scores.softmax(-1, dtype=scores.dtype), slope


@lru_cache(8)
def _future(size: int, group: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    square = torch.full((size, size), -torch.inf, dtype=dtype, device=device)
    return square.triu(1).repeat_interleave(group, dim=0)


def _as_rows(by_token: torch.Tensor, key_heads: int) -> torch.Tensor:
    """[tokens, heads, width] to [key heads, tokens * group, width], so that no key is repeated."""
    return by_token.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _by_token(rows: torch.Tensor, group: int) -> torch.Tensor:
    return rows.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)


class _BlockedAttention(torch.autograd.Function):
    """Keeps the softmax of short blocks only, and redoes the rest, so memory is linear in the length."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: _Rule
    ) -> torch.Tensor:
        group = len(query) // len(key)
        q = _as_rows(query.transpose(0, 1), len(key)) * rule.scale
        k, v = key.contiguous(), value.contiguous()
        out = q.new_empty(*q.shape[:2], v.shape[-1])
        kept = []
        for segment in rule.segments:
            own_k, own_v = k[:, segment.rows], v[:, segment.rows]
            for rows, keys in rule.blocks(segment, group):
                weights, slope = rule.weights(q[:, rows], own_k[:, keys], group)
                out[:, rows] = weights @ own_v[:, keys]
                kept.append(weights if slope is None and weights.shape[-1] <= _KEPT_KEYS else None)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.rule, ctx.group = rule, group
        return _by_token(out, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (q, k, v, *kept), rule, group = ctx.saved_tensors, ctx.rule, ctx.group
        grad, grad_q = _as_rows(grad, len(k)), torch.empty_like(q)
        grad_k, grad_v = (torch.zeros_like(t, dtype=torch.float32) for t in (k, v))
        for segment in rule.segments:
            own_k, own_v = k[:, segment.rows], v[:, segment.rows]
            own_grad_k, own_grad_v = grad_k[:, segment.rows], grad_v[:, segment.rows]
            for rows, keys in rule.blocks(segment, group):
                q_block, k_block, v_block, grad_block = (
                    t.contiguous() for t in (q[:, rows], own_k[:, keys], own_v[:, keys], grad[:, rows])
                )
                ready = kept.pop(0)
                weights, slope = rule.weights(q_block, k_block, group) if ready is None else (ready, None)
                own_grad_v[:, keys] += weights.mT @ grad_block
                grad_scores = torch._softmax_backward_data(
                    grad_block @ v_block.mT, weights, -1, weights.dtype
                )
                if slope is not None:
                    grad_scores *= slope
                grad_q[:, rows] = grad_scores @ k_block
                own_grad_k[:, keys] += grad_scores.mT @ q_block
            if segment.shared:  # then those were copies, not views
                grad_k[:, segment.rows], grad_v[:, segment.rows] = own_grad_k, own_grad_v
        grad_q = _by_token(grad_q.mul_(rule.scale), group).transpose(0, 1)
        return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), None
