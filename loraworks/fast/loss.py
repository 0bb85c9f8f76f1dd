"""The output head and cross-entropy, on trained tokens only and a chunk at a time.

With a frozen head, each chunk's gradient is computed while its logits are at hand, so they are never
kept or recomputed. A head that is trained recomputes each chunk in the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.utils.other import TrainableTokensWrapper
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from loraworks.devices.transfers import to_device
from loraworks.fast.backend import Backend
from loraworks.fast.forward import OfLogits
from loraworks.fast.kernels import Kernels, is_likeliest, joined_chunks
from loraworks.fast.packing import TrainedTokens
from loraworks.models.adapter import ADAPTER_NAME

_CHUNK_LOGITS = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27}
_CPU_COLUMNS = 1024


@dataclass(frozen=True)
class OutputHead:
    """A language model's output head, with what the model does to the logits afterwards."""

    layer: torch.nn.Module
    frozen: Any  # the frozen linear layer inside `layer`, or None if the head is trained or adapted
    scale: float
    softcap: float | None
    tokens: torch.Tensor  # [trained rows]: the ids of the tokens whose rows of the head are trained
    rows: torch.Tensor | None  # [trained rows, hidden]: those rows, which replace the frozen ones
    chunk_rows: int
    kernels: Kernels

    @classmethod
    def of(cls, model: PreTrainedModel, backend: Backend) -> "OutputHead":
        layer = plain = model.get_output_embeddings()
        config, tokens, rows = model.config.get_text_config(), [], None
        if isinstance(layer, TrainableTokensWrapper) and not layer.token_adapter.disable_adapters:
            trained = layer.token_adapter
            tokens, rows = trained.token_indices[ADAPTER_NAME], trained.trainable_tokens_delta[ADAPTER_NAME]
            plain = trained.get_base_layer()
        usual = type(plain) is torch.nn.Linear and not (tokens and plain.bias is not None)
        frozen = plain if usual and not any(p.requires_grad for p in plain.parameters()) else None
        # Cohere and Falcon-H1 multiply their logits, and Granite divides them. The check catches the rest.
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        scale *= getattr(config, "lm_head_multiplier", None) or 1
        softcap = getattr(config, "final_logit_softcapping", None)
        chunk_rows = max(32, _CHUNK_LOGITS[backend.device_type] // config.vocab_size // 32 * 32)
        indices = to_device(np.array(tokens, np.int64), model.device)
        return cls(layer, frozen, scale, softcap, indices, rows, chunk_rows, backend.kernels)

    def at_temperature(self, temperature: float) -> "OutputHead":
        """Return the head whose final logits are divided by `temperature`."""
        return replace(
            self, scale=self.scale / temperature, softcap=self.softcap and self.softcap / temperature
        )

    def losses(self, hidden: torch.Tensor, trained: TrainedTokens) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each trained token's loss, and 1 where it is the likeliest token.

        `hidden` has the last hidden states of all rows, [rows, hidden].
        """
        hidden, targets = hidden.index_select(0, trained.rows), trained.targets
        if self.frozen is not None:
            hidden = hidden.to(self.frozen.weight.dtype)
            return _ChunkedLoss.apply(hidden, self.rows, targets, self, torch.is_grad_enabled())
        chunks = zip(hidden.split(4 * self.chunk_rows), targets.split(4 * self.chunk_rows), strict=True)
        return joined_chunks(
            checkpoint(self._chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks
        )

    def _chunk(self, hidden: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return token_losses(self._all_logits(hidden), targets)

    def _all_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.layer(hidden) if self.scale == 1 else self.layer(hidden) * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def map_logits(self, hidden: torch.Tensor, function: OfLogits) -> torch.Tensor:
        """Apply a function to the logits of these hidden states, [rows, hidden], a chunk at a time."""

        def of_chunk(chunk: slice, own: torch.Tensor) -> torch.Tensor:
            return function(self._all_logits(own).float(), chunk)

        results = []
        for number, own in enumerate(hidden.split(self.chunk_rows)):
            work = partial(of_chunk, slice(number * self.chunk_rows, (number + 1) * self.chunk_rows))
            if not torch.is_grad_enabled():
                results.append(work(own))
            elif self.frozen is not None and self.rows is None:
                results.append(_GradientAtOnce.apply(own, work))
            else:
                results.append(checkpoint(work, own, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(results)


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what `Kernels.cross_entropy` does, through autograd. An ignored target gives two zeros."""
    logits = logits.float()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none"), is_likeliest(logits, targets)


def _logits(hidden: torch.Tensor, head: Any) -> torch.Tensor:
    if not hidden.is_cpu or hidden.dtype != torch.float32 or head.bias is not None:
        return torch.nn.functional.linear(hidden, head.weight, head.bias)
    # For so few rows and so many columns, MKL is a quarter faster on blocks of the vocabulary.
    logits = hidden.new_empty(len(hidden), len(head.weight))
    for part, weight in zip(logits.split(_CPU_COLUMNS, 1), head.weight.split(_CPU_COLUMNS), strict=True):
        torch.mm(hidden, weight.T, out=part)
    return logits


class _GradientAtOnce(torch.autograd.Function):
    """Applies a function from each row to a number, with no trained weights. Only its gradient is kept."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        with torch.enable_grad():
            values = function(rows := rows.detach().requires_grad_())
            ctx.save_for_backward(*torch.autograd.grad(values.sum(), rows))
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (of_rows,) = ctx.saved_tensors
        return torch.mul(of_rows, grad[:, None], out=torch.empty_like(of_rows)), None


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        rows: torch.Tensor | None,
        targets: torch.Tensor,
        head: OutputHead,
        needs_grad: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        weight, size = head.frozen.weight, head.chunk_rows
        chunks = [(empty := hidden.new_empty(0, dtype=torch.float32), empty)]
        grad_hidden = torch.empty_like(hidden) if needs_grad else None
        grad_own = (
            None if rows is None else hidden.new_empty(len(hidden), len(rows))
        )  # of the trained rows' logits
        for first in range(0, len(hidden), size):
            own = slice(first, first + size)
            logits = _logits(hidden[own], head.frozen)
            if rows is not None:
                logits.index_copy_(1, head.tokens, hidden[own] @ rows.to(hidden.dtype).T)
            if head.scale != 1:
                logits *= head.scale
            chunks.append(head.kernels.cross_entropy(logits, targets[own], head.softcap, needs_grad))
            if grad_hidden is None:
                continue
            grad = logits  # the kernel has overwritten them
            if rows is None or grad_own is None:
                torch.mm(grad, weight, out=grad_hidden[own])
            else:
                grad_own[own] = grad.index_select(1, head.tokens)
                through_rows = grad_own[own] @ rows.to(hidden.dtype)
                grad_hidden[own] = grad.index_fill_(1, head.tokens, 0) @ weight + through_rows
        ctx.save_for_backward(grad_hidden, grad_own, None if rows is None else hidden)
        ctx.scale = head.scale
        losses, correct = joined_chunks(chunks)
        ctx.mark_non_differentiable(correct)
        return losses, correct

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden, grad_own, hidden = ctx.saved_tensors
        factor = grad[:, None] * ctx.scale
        # In fp32, since fp16's loss scale may itself be beyond fp16.
        scaled = torch.mul(grad_hidden, factor, out=torch.empty_like(grad_hidden))
        grad_rows = None if grad_own is None else (grad_own.float() * factor).T @ hidden.float()
        return scaled, grad_rows, None, None, None
