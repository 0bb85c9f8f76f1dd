"""rows.cpp, with the signatures of `kernels`. Each gives None for tensors that it does not suit."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    library: ctypes.CDLL
    dtype: torch.dtype

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, ...] | None:
        if not self._suits(x, weight) or weight.shape != x.shape[1:]:
            return None
        results = x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(len(x), 1, dtype=torch.float32)
        self._call("rms_norm", *x.shape, x.contiguous(), weight.contiguous(), float(epsilon), *results)
        return results

    def rms_norm_backward(
        self, grad: Tensor, normed: Tensor, inverse: Tensor, weight: Tensor
    ) -> Tensor | None:
        if not self._suits(grad, normed, weight) or weight.shape != grad.shape[1:]:
            return None
        given = (tensor.contiguous() for tensor in (grad, normed, inverse, weight))
        self._call("rms_norm_backward", *grad.shape, *given, out := grad.new_empty(grad.shape))
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
        if not self._suits(x, cos, sin) or x.stride(2) != 1 or not cos.shape == sin.shape == x[:, :1].shape:
            return None
        out = x.new_empty(x.shape)
        self._call("rotate", *x.shape, x, *x.stride()[:2], cos.contiguous(), sin.contiguous(), out)
        return out

    def gate(self, both: Tensor, silu: bool) -> Tensor | None:
        if not self._suits(both):
            return None
        out = both.new_empty(len(both), both.shape[1] // 2)
        self._call("gate", *out.shape, both.contiguous(), silu, out)
        return out

    def gate_backward(self, grad: Tensor, both: Tensor, silu: bool) -> tuple[Tensor, Tensor] | None:
        if not self._suits(grad, both):
            return None
        grad, both = grad.contiguous(), both.contiguous()
        self._call("gate_backward", *grad.shape, grad, both, silu)
        torch.autograd.graph.increment_version(both)  # so that a second backward pass raises
        return both, grad

    def cross_entropy(self, logits: Tensor, wanted: Tensor, softcap: float | None) -> Tensor | None:
        if not self._suits(logits) or not logits.is_contiguous() or wanted.dtype != torch.long:
            return None
        if ((wanted < 0) | (wanted >= logits.shape[1])).any():
            return None
        losses, per_softcap = (
            logits.new_empty(len(logits), dtype=torch.float32),
            1 / softcap if softcap else 0.0,
        )
        self._call("cross_entropy", *logits.shape, logits, wanted.contiguous(), per_softcap, losses)
        return losses

    def _suits(self, *tensors: Tensor) -> bool:
        return all(tensor.is_cpu and tensor.dtype == self.dtype for tensor in tensors)

    def _call(self, name: str, *arguments: Tensor | int | float) -> None:
        getattr(self.library, name)(*map(_for_c, (torch.get_num_threads(), *arguments)))


def _for_c(argument: Tensor | int | float) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_longlong(argument)
