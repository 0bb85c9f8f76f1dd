"""RMS norm with a frozen weight, as one autograd function.

transformers spells it as eight operations in fp32, and autograd keeps an fp32 copy of the input.
"""

from functools import partial
from typing import Any

import torch

from loraworks.fast import kernels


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
    if weight.is_meta:
        return True
    x = torch.linspace(-1, 3, len(weight)).to(weight)[None]
    return torch.allclose(_forward(norm, x), norm(x), rtol=4 * torch.finfo(x.dtype).eps, atol=1e-6)


def _forward(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        out, normed, inverse = kernels.rms_norm(x.reshape(-1, x.shape[-1]), weight, epsilon)
        ctx.save_for_backward(normed, inverse, weight)
        return torch.ops.aten._unsafe_view(out, x.shape)  # nothing else has `out`, and FSDP warns of a view

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows = grad.reshape(-1, grad.shape[-1])
        return kernels.rms_norm_backward(rows, *ctx.saved_tensors).view(grad.shape), None, None
