"""Rotary embedding as one autograd function, in place of transformers' five operations each way."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loraworks.fast import kernels

_NAME = "apply_rotary_pos_emb"


def set_fused_rotary(model: torch.nn.Module, on: bool) -> None:
    """Attention looks its rotation up in its own source file, which is the only place to hook it.

    The hook stays, and acts only on angles that a model with this turned on has marked.
    """
    for angles in model.modules():
        if type(angles).__name__.endswith("RotaryEmbedding"):
            vars(angles).pop("forward", None)
            source = sys.modules[type(angles).__module__]
            theirs: Any = getattr(source, _NAME, None)
            hooked = isinstance(theirs, partial) and theirs.func is _apply
            if on and (hooked or _is_the_usual_kind(theirs)):
                setattr(source, _NAME, theirs if hooked else partial(_apply, theirs))
                angles.forward = partial(_marking, angles.forward)


def _marking(forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
    result = forward(*given, **options)
    if isinstance(result, tuple) and len(result) == 2 and result[1].ndim == 3:
        first, second = result[1][0, :, None].chunk(2, dim=-1)
        result[1].signed = torch.cat([-first, second], dim=-1)
    return result


def _is_the_usual_kind(theirs: Callable[..., Any]) -> bool:
    """Some interleave their pairs."""
    q, angles = (
        torch.linspace(-1, 2, 48).view(1, 2, 3, 8),
        torch.linspace(0, 3, 12).view(1, 3, 4).repeat(1, 1, 2),
    )
    try:
        expected = theirs(q, q, angles.cos(), angles.sin())[0]
    except Exception:
        return False
    return torch.allclose(
        _apply(theirs, q, q, *_marking(lambda: (angles.cos(), angles.sin())))[0], expected, atol=1e-5
    )


def _apply(theirs: Callable[..., Any], *given: Any, **options: Any) -> Any:
    if len(given) == 4 and not options and hasattr(given[3], "signed"):
        q, k, cos, sin = given  # [1, heads, tokens, width] and [1, tokens, width]
        if q.ndim == 4 and cos.shape == (1, *q.shape[2:]) and len(q) == 1 and cos.dtype == q.dtype:
            cos, sin = cos[0, :, None], sin.signed
            return tuple(_Rotate.apply(x[0].transpose(0, 1), cos, sin).transpose(0, 1)[None] for x in (q, k))
    return theirs(*given, **options)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return kernels.rotate(grad, cos, sin.roll(sin.shape[-1] // 2, -1)), None, None
