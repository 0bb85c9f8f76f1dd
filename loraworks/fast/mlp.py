"""A gated MLP as one autograd function. It keeps half the activations, and redoes one product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loraworks.fast import kernels
from loraworks.fast.lora import GATE_AND_UP, Projection, is_linear

Rows = Callable[[], torch.Tensor]


def set_fused_mlps(
    model: torch.nn.Module, on: bool, last: torch.nn.Module | None = None, rows: Rows | None = None
) -> None:
    """An MLP inside the `last` layer works only on `rows()`, since no other row's result is read."""
    kinds: dict[type, bool | None] = {}
    final = set(last.modules()) if last else set()
    for mlp in model.modules():
        first = Projection.joined(mlp, GATE_AND_UP)
        if first and is_linear(getattr(mlp, "down_proj", None)):
            vars(mlp).pop("forward", None)
            parts = first, Projection.of([mlp.down_proj])
            if on and type(mlp) not in kinds:
                kinds[type(mlp)] = _activation(mlp, *parts)
            if on and (silu := kinds[type(mlp)]) is not None:
                mlp.forward = partial(_forward, *parts, silu, rows if mlp in final else None)


@torch.no_grad()
def _activation(mlp: Any, first: Projection, second: Projection) -> bool | None:
    """True for SiLU, False for tanh's GELU, and None if the module does anything else. Trying it tells."""
    if not hasattr(mlp, "act_fn") or first.widths[0] != first.widths[1]:
        return None
    ramp = torch.linspace(-20, 20, 401)
    active = mlp.act_fn(ramp) if not list(getattr(mlp.act_fn, "parameters", list)()) else ramp
    for silu in (True, False):
        if torch.allclose(active, kernels.gate(torch.stack([ramp, ramp * 0 + 1], 1), silu)[:, 0], atol=1e-5):
            if first.weight().is_meta:
                return silu
            x = torch.linspace(-3, 3, first.weight().shape[1]).to(first.weight())[None, None]
            try:
                theirs, ours = mlp(x).float(), _forward(first, second, silu, None, x).float()
            except (TypeError, AttributeError):  # it takes or gives more than a tensor
                return None
            rounding = 8 * max(torch.finfo(x.dtype).eps, 2e-4) * theirs.norm()
            return silu if (theirs - ours).norm() <= rounding else None
    return None


def _forward(
    first: Projection, second: Projection, silu: bool, wanted: Rows | None, x: torch.Tensor
) -> torch.Tensor:
    rows, trained = first.rows(x), (*first.trained(), *second.trained())
    if wanted is None or len(chosen := wanted()) > 0.9 * len(rows) or len(rows) != x.shape[1] or x.ndim != 3:
        return _GatedMlp.apply(first, second, silu, rows, *trained).view(*x.shape[:-1], -1)
    out = _GatedMlp.apply(first, second, silu, rows.index_select(0, chosen), *trained)
    return out.new_zeros(len(rows), out.shape[1]).index_copy(0, chosen, out)[None]


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Projection, second: Projection, silu: bool, x: torch.Tensor, *trained: torch.Tensor
    ) -> torch.Tensor:
        both, first_low = first.forward(x, x)  # [tokens, 2 * inner]
        inner = kernels.gate(both, silu)
        out, second_low = second.forward(inner, inner)
        ctx.save_for_backward(x if first.adapted else None, both, first_low, second_low)
        ctx.parts = first, second, silu
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, both, first_low, second_low), (first, second, silu) = ctx.saved_tensors, ctx.parts
        grad_inner, _, grad_low = second.backward(grad, True)
        grad_both, inner = kernels.gate_backward(grad_inner, both, silu)
        of_second = second.gradients(grad, grad_low, inner, second_low)
        del grad_inner, inner
        grad_x, _, grad_low = first.backward(grad_both, ctx.needs_input_grad[3])
        return None, None, None, grad_x, *first.gradients(grad_both, grad_low, x, first_low), *of_second
