"""The output head and cross-entropy, on trained tokens only and a chunk at a time.

With a frozen head, each chunk's gradient is worked out while its logits are at hand, so they are
never kept or redone. A head that is trained redoes each chunk in the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch.utils.checkpoint import checkpoint

from loraworks.fast import kernels
from loraworks.models.adapter import ADAPTER_NAME

_CHUNK_LOGITS = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27, "meta": 2**23}  # a trace is as a CPU's
_CACHED_LOGITS = 2**19  # on a CPU, the softmax takes as many as stay in its cache


@dataclass(frozen=True)
class OutputHead:
    layer: Any
    frozen: Any  # the plain linear layer that it comes to, if it does
    size: int
    scale: float
    softcap: float | None
    tokens: list[int]  # those whose rows are trained, and so replaced by
    rows: torch.Tensor | None

    @classmethod
    def of(cls, model: Any) -> "OutputHead":
        layer = plain = model.get_output_embeddings()
        config, tokens, rows = model.config.get_text_config(), [], None
        if isinstance(layer, TrainableTokensWrapper) and not layer.token_adapter.disable_adapters:
            trained = layer.token_adapter
            tokens, rows = trained.token_indices[ADAPTER_NAME], trained.trainable_tokens_delta[ADAPTER_NAME]
            plain = trained.get_base_layer()
        usual = type(plain) is torch.nn.Linear and not (tokens and plain.bias is not None)
        frozen = plain if usual and not any(p.requires_grad for p in plain.parameters()) else None
        # Cohere multiplies its logits and Granite divides them. The check catches any other way.
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(layer, frozen, config.vocab_size, scale, softcap, tokens, rows)

    def losses(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Of each trained token. `hidden` is [trained tokens, hidden]."""
        size = max(32, _CHUNK_LOGITS[hidden.device.type] // self.size // 32 * 32)
        if self.frozen is not None:
            hidden = hidden.to(self.frozen.weight.dtype)
            return _ChunkedLoss.apply(hidden, self.rows, targets, self, size, torch.is_grad_enabled())
        chunks = zip(hidden.split(4 * size), targets.split(4 * size), strict=True)
        return torch.cat(
            [
                checkpoint(self._chunk, *chunk, use_reentrant=False, preserve_rng_state=False)
                for chunk in chunks
            ]
        )

    def _chunk(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.layer(hidden) * self.scale
        logits = (logits / self.softcap).tanh() * self.softcap if self.softcap else logits
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        rows: torch.Tensor | None,
        targets: torch.Tensor,
        head: OutputHead,
        size: int,
        learning: bool,
    ) -> torch.Tensor:
        in_cache = hidden.device.type in ("cpu", "meta") and not kernels.cross_entropy.compiled
        at_once = max(8, _CACHED_LOGITS // head.size) if in_cache else size
        weight, losses = head.frozen.weight, [hidden.new_empty(0, dtype=torch.float32)]
        grad_hidden = torch.empty_like(hidden) if learning else None
        grad_own = None if rows is None else hidden.new_empty(len(hidden), len(rows))  # of their logits
        for first in range(0, len(hidden), size):
            h, wanted = hidden[first : first + size], targets[first : first + size, None]
            logits = torch.nn.functional.linear(h, weight, head.frozen.bias)
            if rows is not None:
                logits[:, head.tokens] = h @ rows.to(h.dtype).T
            if head.scale != 1:
                logits *= head.scale
            if head.softcap:
                logits.div_(head.softcap).tanh_().mul_(head.softcap)
            for part, part_wanted in zip(logits.split(at_once), wanted.split(at_once), strict=True):
                if learning:
                    losses.append(kernels.cross_entropy(part, part_wanted, head.softcap))
                else:
                    losses.append(-part.log_softmax(-1, dtype=torch.float32).gather(1, part_wanted)[:, 0])
            if grad_hidden is None:
                continue
            grad = logits
            through_rows: Any = 0
            if rows is not None and grad_own is not None:
                grad_own[first : first + size] = own = grad[:, head.tokens]
                through_rows = own @ rows.to(h.dtype)
                grad[:, head.tokens] = 0
            grad_hidden[first : first + size] = grad @ weight + through_rows
        ctx.save_for_backward(grad_hidden, grad_own, None if rows is None else hidden)
        ctx.scale = head.scale
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden, grad_own, hidden = ctx.saved_tensors
        factor = grad[:, None] * ctx.scale
        # In fp32, since fp16's loss scale may itself be beyond fp16.
        scaled = (grad_hidden.float() * factor).to(grad_hidden.dtype)
        grad_rows = None if grad_own is None else (grad_own.float() * factor).T @ hidden.float()
        return scaled, grad_rows, None, None, None, None
