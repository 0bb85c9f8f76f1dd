"""The fast path's element-wise arithmetic. `compiling` can put one fused loop in the place of each.

Uncompiled, each is written to make few passes over memory. A kernel's first `by_row` arguments
have a row for each token, and that is the only size that varies.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

aten = torch.ops.aten


class Kernel:
    def __init__(self, function: Callable[..., Any], by_row: int) -> None:
        self.plain, self.by_row = function, by_row
        self.compiled: Callable[..., Any] | None = None  # it gives None for arguments that it does not suit
        KERNELS.append(self)

    def __call__(self, *arguments: Any) -> Any:
        result = self.compiled(*arguments) if self.compiled else None
        return self.plain(*arguments) if result is None else result


KERNELS: list[Kernel] = []


def _kernel(by_row: int) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda function: Kernel(function, by_row)


@_kernel(1)
def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, ...]:
    """The result, the rows before the weight, and what each was multiplied by."""
    exact = x.to(torch.float32, copy=True)
    inverse = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_()
    inverse = inverse.div_(x.shape[-1]).add_(epsilon).rsqrt_()
    normed = exact.mul_(inverse).to(x.dtype)
    return weight * normed, normed, inverse


@_kernel(3)
def rms_norm_backward(
    grad: torch.Tensor, normed: torch.Tensor, inverse: torch.Tensor, weight: torch.Tensor
) -> torch.Tensor:
    scaled, exact = (grad * weight).float(), normed.float()
    along = torch.linalg.vecdot(scaled, exact)[:, None]
    return scaled.addcmul_(exact, along, value=-1 / normed.shape[-1]).mul_(inverse).to(normed.dtype)


@_kernel(3)
def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, width], by [tokens, 1, width]. The first half of `sin` is negated already."""
    if is_compiling():
        return x * cos + x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)


def _activated(gate: torch.Tensor, silu: bool) -> torch.Tensor:
    return aten.silu(gate) if silu else aten.gelu(gate, approximate="tanh")


@_kernel(1)
def gate(both: torch.Tensor, silu: bool) -> torch.Tensor:
    """`both` is the gate's and the up projection's outputs, side by side."""
    gate, up = both.chunk(2, dim=1)
    return _activated(gate, silu).mul_(up)


@_kernel(2)
def gate_backward(grad: torch.Tensor, both: torch.Tensor, silu: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of `both`, and the forward result, which is cheaper to redo than to keep.

    It may overwrite its arguments.
    """
    gate, up = both.chunk(2, dim=1)
    active = _activated(gate, silu)
    if is_compiling():
        through = grad * up
        inner = (
            aten.silu_backward(through, gate)
            if silu
            else aten.gelu_backward(through, gate, approximate="tanh")
        )
        return torch.cat([inner, grad * active], dim=1), active * up
    grad_gate, grad_up = (result := torch.empty_like(both)).chunk(2, dim=1)
    torch.mul(grad, active, out=grad_up)
    if silu:
        aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=grad_gate)
    else:
        grad_gate.copy_(aten.gelu_backward(grad.mul_(up), gate, approximate="tanh"))
    return result, active.mul_(up)


@_kernel(2)
def cross_entropy(logits: torch.Tensor, wanted: torch.Tensor, softcap: float | None) -> torch.Tensor:
    """Each row's loss, in fp32. `logits` is overwritten with its gradient."""
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    loss = -log_p.gather(1, wanted)[:, 0]
    if is_compiling():
        grad = log_p.exp() - (torch.arange(logits.shape[1], device=logits.device) == wanted).float()
    else:
        grad = log_p.exp_().scatter_add_(1, wanted, log_p.new_full(wanted.shape, -1))
    if softcap:
        grad *= 1 - (logits.float() / softcap).square_()
    logits.copy_(grad)
    return loss
