"""RMS norm with a frozen weight, as one autograd function.

transformers spells it as eight operations in fp32, and autograd keeps an fp32 copy of the input.
"""

from functools import partial
from typing import Any

import torch


def set_lean_norms(model: torch.nn.Module, on: bool) -> None:
    for norm in model.modules():
        if type(norm).__name__.endswith("RMSNorm"):
            vars(norm).pop("forward", None)
            if on and _is_the_usual_kind(norm):
                norm.forward = partial(_forward, norm)


@torch.no_grad()
def _is_the_usual_kind(norm: Any) -> bool:
    """Some scale by one plus the weight, or normalise in groups. Trying one tells."""
    weight = getattr(norm, "weight", None)
    if weight is None or weight.ndim != 1 or weight.requires_grad or not hasattr(norm, "variance_epsilon"):
        return False
    x = torch.linspace(-1, 3, len(weight)).to(weight)[None]
    return torch.allclose(_forward(norm, x), norm(x), rtol=4 * torch.finfo(x.dtype).eps, atol=1e-6)


def _forward(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        exact = x.to(torch.float32, copy=True)
        inverse = (
            torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
            .square_()
            .div_(x.shape[-1])
            .add_(epsilon)
            .rsqrt_()
        )
        normed = exact.mul_(inverse).to(x.dtype)
        ctx.save_for_backward(normed, inverse, weight)
        return weight * normed

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        normed, inverse, weight = ctx.saved_tensors
        scaled, exact = (grad * weight).float(), normed.float()
        along = (scaled * exact).mean(-1, keepdim=True)
        return scaled.addcmul_(exact, along, value=-1).mul_(inverse).to(normed.dtype), None, None
