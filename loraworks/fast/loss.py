"""The output head and cross-entropy, on trained tokens only and a chunk at a time.

Each chunk's gradient is worked out while its logits are at hand, so they are never kept or redone.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper

from loraworks.fast import kernels
from loraworks.fast.attention import Unsupported
from loraworks.models.adapter import ADAPTER_NAME

_CHUNK_LOGITS = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27, "meta": 2**23}  # a trace is as a CPU's
_CACHED_LOGITS = 2**19  # on a CPU, the softmax takes as many as stay in its cache


@dataclass(frozen=True)
class Head:
    weight: torch.Tensor  # [vocabulary, hidden]
    bias: torch.Tensor | None
    scale: float
    softcap: float | None
    tokens: list[int]  # those whose rows are trained, and so replaced by
    rows: torch.Tensor | None

    @classmethod
    def of(cls, model: Any) -> "Head":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        tokens, rows = [], None
        if isinstance(layer, TrainableTokensWrapper):
            trained = layer.token_adapter
            tokens, rows = trained.token_indices[ADAPTER_NAME], trained.trainable_tokens_delta[ADAPTER_NAME]
            layer = trained.get_base_layer()
        if type(layer) is not torch.nn.Linear or (tokens and layer.bias is not None):
            raise Unsupported("its output head is not a plain frozen linear layer")
        # Cohere multiplies its logits and Granite divides them. The check catches any other way.
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(
            layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None), tokens, rows
        )

    def summed_loss(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """`hidden` is [trained tokens, hidden]."""
        return _ChunkedLoss.apply(hidden, self.rows, targets, self, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        rows: torch.Tensor | None,
        targets: torch.Tensor,
        head: Head,
        learning: bool,
    ) -> torch.Tensor:
        size = max(32, _CHUNK_LOGITS[hidden.device.type] // len(head.weight) // 32 * 32)
        at_once = (
            max(8, _CACHED_LOGITS // len(head.weight))
            if hidden.device.type in ("cpu", "meta") and not kernels.cross_entropy.compiled
            else size
        )
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if learning else None
        grad_rows = None if rows is None else torch.zeros_like(rows)
        for first in range(0, len(hidden), size):
            h, wanted = hidden[first : first + size], targets[first : first + size, None]
            logits = torch.nn.functional.linear(h, head.weight, head.bias)
            if rows is not None:
                logits[:, head.tokens] = h @ rows.to(h.dtype).T
            if head.scale != 1:
                logits *= head.scale
            if head.softcap:
                logits.div_(head.softcap).tanh_().mul_(head.softcap)
            for part, part_wanted in zip(logits.split(at_once), wanted.split(at_once), strict=True):
                if learning:
                    total += kernels.cross_entropy(part, part_wanted, head.softcap)
                else:
                    total -= part.log_softmax(-1, dtype=torch.float32).gather(1, part_wanted).sum()
            if grad_hidden is None:
                continue
            grad = logits
            through_rows: Any = 0
            if rows is not None and grad_rows is not None:
                own = grad[:, head.tokens]
                grad_rows += own.float().T @ h.float()
                through_rows = own @ rows.to(h.dtype)
                grad[:, head.tokens] = 0
            grad_hidden[first : first + size] = grad @ head.weight + through_rows
        ctx.save_for_backward(grad_hidden, grad_rows)
        ctx.scale = head.scale
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden, grad_rows = ctx.saved_tensors
        factor = grad * ctx.scale
        # In fp32, since fp16's loss scale may itself be beyond fp16.
        scaled = (grad_hidden.float() * factor).to(grad_hidden.dtype)
        return scaled, None if grad_rows is None else grad_rows * factor, None, None, None
