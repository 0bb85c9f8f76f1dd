"""Frozen linear layers and their LoRA adapters as one autograd function.

PEFT casts each input to fp32 and keeps the copy, then scales and adds in passes of their own. This
keeps only the input that the layer had anyway, and adds inside the matmul. Layers that share an
input, as query, key and value do, share their matmuls too.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from peft.tuners import lora
from transformers.pytorch_utils import Conv1D

from loraworks.memory.allocator import drop_pages
from loraworks.models.adapter import ADAPTER_NAME
from loraworks.models.quantized import dequantized, is_quantized

QKV, GATE_AND_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def _is_frozen(base: Any) -> bool:
    return not any(p is not None and p.requires_grad for p in (base.weight, base.bias))


def is_adapted(layer: Any) -> bool:
    """With plain LoRA, which is all that it trains."""
    if not isinstance(layer, lora.LoraLayer) or layer.lora_variant or any(layer.lora_bias.values()):
        return False
    base = layer.base_layer
    usual = type(layer) is lora.Linear and type(base) in (torch.nn.Linear, Conv1D)
    return (usual or is_quantized(base)) and _is_frozen(base)


def _base(layer: Any) -> Any:
    return layer.base_layer if is_adapted(layer) else layer


def is_linear(layer: Any) -> bool:
    """With a frozen weight that is whole on this device."""
    base = _base(layer)
    if base is not layer and is_quantized(base):  # with no adapter, it keeps its own forward
        return True
    return type(base) is torch.nn.Linear and type(base.weight) is torch.nn.Parameter and _is_frozen(base)


def siblings(owner: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    """These linear layers of `owner`, if it has them all and they take inputs of one width."""
    layers = [getattr(owner, name, None) for name in names]
    if all(map(is_linear, layers)):
        kinds = {(b.in_features, b.weight.dtype, b.bias is None) for b in map(_base, layers)}
        return layers if len(kinds) == 1 else []
    return []


def join_weights(model: torch.nn.Module) -> None:
    """Lay siblings' weights end to end. Each layer keeps a view of its part, so nothing is held twice."""
    uses = Counter(
        p.data_ptr()
        for _, p in model.named_parameters(remove_duplicate=False)
        if type(p) is torch.nn.Parameter and not p.is_meta
    )
    for owner in model.modules():
        for names in (QKV, GATE_AND_UP):
            weights = [_base(layer).weight for layer in siblings(owner, names)]
            if weights and all(w.is_meta or uses[w.data_ptr()] == 1 for w in weights):
                vars(owner)[f"_joined_{names[0]}"] = joined = torch.cat([w.data for w in weights])
                for weight, part in zip(weights, joined.split([len(w) for w in weights]), strict=True):
                    drop_pages(weight.data)
                    weight.data = part


@dataclass(frozen=True)
class Projection:
    """One or more layers' frozen part, and where their adapters go. Without gradients of its own."""

    weight: Callable[[], torch.Tensor]  # [out, in]; a quantised one is worked out for each use, and not kept
    dtype: torch.dtype
    bias: torch.Tensor | None
    adapted: list[tuple[Any, slice, slice]]  # a layer, its part of the output, and its part of the rank
    widths: list[int]

    @classmethod
    def of(cls, layers: Sequence[Any], weight: torch.Tensor | None = None) -> "Projection":
        bases = [_base(layer) for layer in layers]
        first = bases[0]
        bias = first.bias if len(bases) == 1 or first.bias is None else torch.cat([b.bias for b in bases])
        widths = [base.nf if isinstance(base, Conv1D) else base.out_features for base in bases]
        ranks = [
            layer.r[ADAPTER_NAME] if is_adapted(layer) and not layer.disable_adapters else 0
            for layer in layers
        ]
        places = zip(layers, _spans(widths), _spans(ranks), strict=True)
        adapted = [place for place, rank in zip(places, ranks, strict=True) if rank]
        if is_quantized(first):
            return cls(partial(_dequantized, bases), first.compute_dtype, bias, adapted, widths)
        whole = (
            weight if weight is not None else first.weight.T if isinstance(first, Conv1D) else first.weight
        )
        return cls(lambda: whole, whole.dtype, bias, adapted, widths)

    @classmethod
    def joined(cls, owner: torch.nn.Module, names: Sequence[str]) -> "Projection | None":
        weight = vars(owner).get(f"_joined_{names[0]}")
        layers = siblings(owner, names)
        quantized = layers and all(is_quantized(_base(layer)) for layer in layers)
        return cls.of(layers, weight) if quantized or (layers and weight is not None) else None

    def rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.dtype)

    def trained(self) -> list[torch.Tensor]:
        """Each adapter's A and B, in fp32."""
        return [m[ADAPTER_NAME].weight for layer, *_ in self.adapted for m in (layer.lora_A, layer.lora_B)]

    def forward(self, x: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The output, and the adapters' [tokens, rank]. `source` is their input, after any dropout."""
        out = torch.nn.functional.linear(x, self.weight(), self.bias)
        if not self.adapted:
            return out, None
        a, b = self._matrices()
        low = source @ a.T
        return out.addmm_(low, b.T), low

    def backward(self, grad: torch.Tensor, to_input: bool, apart: bool = False) -> tuple[Any, Any, Any]:
        """The gradients of the input, of the adapters' input if that is `apart`, and of `low`."""
        grad_x = grad @ self.weight() if to_input else None
        if not self.adapted:
            return grad_x, None, None
        a, b = self._matrices()
        grad_low = grad @ b
        if grad_x is None or apart:
            return grad_x, grad_low @ a if to_input else None, grad_low
        return grad_x.addmm_(grad_low, a), None, grad_low

    def gradients(self, grad: torch.Tensor, grad_low: Any, source: Any, low: Any) -> list[torch.Tensor]:
        """Of `trained()`."""
        if not self.adapted:
            return []
        grad_a, grad_b = (grad_low.T @ source).float(), (low.T @ grad).T
        return [
            part
            for layer, rows, rank in self.adapted
            for part in (
                grad_a[rank],
                grad_b[rows, rank]
                .to(torch.float32, memory_format=torch.contiguous_format)
                .mul(layer.scaling[ADAPTER_NAME]),
            )
        ]

    def _matrices(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The As one above the other, and the Bs, scaled, along a diagonal, in the base's type."""
        trained = self.trained()
        b = trained[0].new_zeros(sum(self.widths), self.adapted[-1][2].stop, dtype=self.dtype)
        for (layer, rows, rank), own in zip(self.adapted, trained[1::2], strict=True):
            torch.mul(own, layer.scaling[ADAPTER_NAME], out=b[rows, rank])
        return (torch.cat(trained[::2]) if len(trained) > 2 else trained[0]).to(self.dtype), b


def _dequantized(bases: Sequence[Any]) -> torch.Tensor:
    parts = [dequantized(base, base.compute_dtype) for base in bases]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _spans(sizes: list[int]) -> Iterator[slice]:
    return (slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projection: Projection,
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        *trained: torch.Tensor,
    ) -> torch.Tensor:
        source = x if dropped is None else dropped
        out, low = projection.forward(x, source)
        ctx.save_for_backward(source if trained else None, low)
        ctx.projection, ctx.dropout = projection, dropped is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_x, grad_dropped, grad_low = ctx.projection.backward(grad, ctx.needs_input_grad[1], ctx.dropout)
        return None, grad_x, grad_dropped, *ctx.projection.gradients(grad, grad_low, *ctx.saved_tensors)


def _alone(layer: Any, x: torch.Tensor) -> torch.Tensor:
    projection = Projection.of([layer])  # each time, since a sharded layer's weight comes and goes
    rows = projection.rows(x)
    dropped = layer.lora_dropout[ADAPTER_NAME](rows)
    out = _Project.apply(projection, rows, None if dropped is rows else dropped, *projection.trained())
    return out.view(*x.shape[:-1], -1)


class _Together:
    """The first sibling that is called works out all their outputs, and the others pick theirs up."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        self._input: torch.Tensor | None = None
        self._waiting: dict[int, torch.Tensor] = {}

    def forward(self, index: int, x: torch.Tensor) -> torch.Tensor:
        if x is not self._input or index not in self._waiting:
            projection = self._projection
            out = _Project.apply(projection, projection.rows(x), None, *projection.trained())
            self._waiting = dict(enumerate(out.view(*x.shape[:-1], -1).split(projection.widths, -1)))
        own = self._waiting.pop(index)
        self._input = x if self._waiting else None
        return own


def set_fused(model: torch.nn.Module, on: bool, together: bool = False) -> None:
    """`together` needs adapters with no dropout, which would give each an input of its own."""
    for layer in model.modules():
        if is_adapted(layer) or is_linear(layer):
            vars(layer).pop("forward", None)
            if on and is_adapted(layer):
                layer.forward = partial(_alone, layer)
    for owner in model.modules() if on and together else ():
        if projection := Projection.joined(owner, QKV):
            shared = _Together(projection)
            for index, layer in enumerate(siblings(owner, QKV)):
                layer.forward = partial(shared.forward, index)
