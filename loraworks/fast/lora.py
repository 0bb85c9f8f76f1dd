"""A frozen linear layer and its LoRA adapter as one autograd function.

PEFT casts each input to fp32 and keeps the copy, then scales and adds in passes of their own. This
keeps only the input that the layer had anyway, and adds inside the matmul.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from transformers.pytorch_utils import Conv1D

from loraworks.models.adapter import ADAPTER_NAME


def set_fused(model: torch.nn.Module, on: bool) -> None:
    for layer in model.modules():
        if (
            type(layer) is lora.Linear
            and type(layer.base_layer) in (torch.nn.Linear, Conv1D)
            and not layer.lora_variant
        ):
            vars(layer).pop("forward", None)
            if on:
                layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    base, rows = layer.base_layer, x.reshape(-1, x.shape[-1])
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    dropped = layer.lora_dropout[ADAPTER_NAME](rows)
    a, b = layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight
    scale = layer.scaling[ADAPTER_NAME]
    out = _LoraLinear.apply(rows, None if dropped is rows else dropped, weight, base.bias, a, b, scale)
    return out.view(*x.shape[:-1], -1)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,  # [tokens, in]
        dropped: torch.Tensor | None,  # the adapter's input, if it is not x
        weight: torch.Tensor,  # [out, in]
        bias: torch.Tensor | None,
        a: torch.Tensor,  # [rank, in], fp32
        b: torch.Tensor,  # [out, rank], fp32
        scale: float,
    ) -> torch.Tensor:
        source = x if dropped is None else dropped
        a, b = a.to(x.dtype), b.to(x.dtype)
        low = source @ a.T
        ctx.save_for_backward(source, low, weight, a, b)
        ctx.scale, ctx.dropout = scale, dropped is not None
        return torch.nn.functional.linear(x, weight, bias).addmm_(low, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        source, low, weight, a, b = ctx.saved_tensors
        grad_low = (grad @ b).mul_(ctx.scale)
        grad_a, grad_b = (grad_low.T @ source).float(), (grad.T @ low).float().mul_(ctx.scale)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight
            if ctx.dropout:
                grad_dropped = grad_low @ a
            else:
                grad_x.addmm_(grad_low, a)
        return grad_x, grad_dropped, None, None, grad_a, grad_b, None
