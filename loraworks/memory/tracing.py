"""What a pass's activations take, by running it on tensors that have shapes and no data."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from loraworks.data.prepare import Example
from loraworks.errors import first_line
from loraworks.fast.lora import join_weights
from loraworks.fast.path import FastPath, PlainPath
from loraworks.models.adapter import attach_adapter
from loraworks.models.base import layers_of, skeleton
from loraworks.models.dropout import CurrentPass
from loraworks.spec import Spec

log = logging.getLogger(__name__)

_TRACED_LAYERS = 3  # the first needs no gradient for its input and the last skips rows; the rest are alike


@dataclass(frozen=True)
class Activations:
    layers: int
    kept: int  # by each layer, for the backward pass
    boundary: int  # what a checkpointed layer keeps in place of that
    passing: int  # the most that is in use besides, as by the loss
    traced: bool

    def peak(self, checkpointed: int) -> int:
        # A checkpointed layer has its activations again while its gradient is worked out.
        whole = max(1, self.layers - checkpointed)
        return self.passing + whole * self.kept + checkpointed * self.boundary

    def fewest_checkpointed(self, room: float) -> int:
        return next((count for count in range(self.layers) if self.peak(count) <= room), self.layers)


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function is torch.ops.aten._local_scalar_dense.default
            and args[0].is_meta
            and args[0].dtype == torch.bool
        ):
            return False  # transformers asks whether a mask can be left out
        given = {
            t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)
        }
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage())._cdata not in given:
                given.add(storage._cdata)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


class _AsFlash(torch.overrides.TorchFunctionMode):
    """With no device, torch would work attention out as a whole matrix, which no real device keeps."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args[:3])[0]
        return function(*args, **kwargs or {})


def trace(
    spec: Spec, config: Any, dtype: torch.dtype, examples: Sequence[Example], fast: bool
) -> Activations:
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            return _trace(spec, config, dtype, examples, fast)
    except Exception as error:  # as when a router's choice depends on the data
        log.debug("The model cannot be traced (%s), so its sizes alone are used.", first_line(error))
        return from_sizes(config, dtype, sum(len(e.ids) for e in examples), fast)


def _trace(
    spec: Spec, config: Any, dtype: torch.dtype, examples: Sequence[Example], fast: bool
) -> Activations:
    base = skeleton(spec.base_model, config, dtype)
    layers = layers_of(base)
    for stack in [m for m in base.modules() if isinstance(m, torch.nn.ModuleList) and layers[0] in m]:
        del stack[_TRACED_LAYERS:]
    model, tally, marks = attach_adapter(spec, base, []), _Tally(), list[int]()
    if fast and not spec.dropout:
        join_weights(model)
    path = FastPath(model, CurrentPass(0)) if fast else PlainPath(model, CurrentPass(0), torch.float32)
    path.activate()
    for layer in (traced := layers[:_TRACED_LAYERS]):
        layer.register_forward_hook(lambda *_: marks.append(tally.now))
    with _AsFlash(), tally:
        path.summed_loss(examples, 0).backward()
    kept = marks[1] - marks[0] if len(marks) > 1 else marks[0]
    boundary = path.cost(examples) * config.get_text_config().hidden_size * dtype.itemsize
    return Activations(len(layers), kept, boundary, max(0, tally.peak - len(traced) * kept), traced=True)


def from_sizes(config: Any, dtype: torch.dtype, tokens: int, fast: bool) -> Activations:
    """On the generous side."""
    text = config.get_text_config()
    hidden, inner = text.hidden_size, getattr(text, "intermediate_size", None)
    kept = tokens * dtype.itemsize * (16 * hidden + 5 * (inner if isinstance(inner, int) else 4 * hidden))
    logits = min(tokens, 256 if fast else tokens) * text.vocab_size * 16
    layers = getattr(text, "num_hidden_layers", 1)
    return Activations(layers, kept, tokens * hidden * dtype.itemsize, kept + logits, traced=False)
