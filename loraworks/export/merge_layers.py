"""Computing in fp32 with a model that is kept in a smaller type, a layer at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from loraworks.models.base import is_layer
from loraworks.models.quantized import dequantized, is_quantized

# A parameter, to what gives the value that stands in for it.
StandIns = Mapping[torch.Tensor, Callable[[], torch.Tensor]]


def dequantizers(model: Any, quantized: Any) -> StandIns:
    """`model` and `quantized` are the same base. PEFT would round a merge into the second again."""

    def weight(layer: Any, transposed: bool) -> torch.Tensor:
        return dequantized(layer).T if transposed else dequantized(layer)

    plain = dict(model.named_modules())
    return {
        plain[name].weight: partial(weight, layer, isinstance(plain[name], Conv1D))
        for name, layer in quantized.named_modules()
        if is_quantized(layer)
    }


class Layers:
    """What lies outside the model's layers, such as its embeddings, is fp32 from here on."""

    def __init__(self, model: Any, stand_ins: StandIns) -> None:
        self._model, self._stand_ins = model, stand_ins
        self.named: dict[str, torch.nn.Module] = {}
        for name, module in model.named_modules():
            if is_layer(model, module) and not self.hold(name):
                self.named[name] = module
        for name, parameter in model.named_parameters():
            if not self.hold(name):
                parameter.data = self._wide(parameter)

    def hold(self, name: str) -> bool:
        return name.startswith(tuple(f"{layer}." for layer in self.named))

    def _wide(self, parameter: torch.Tensor) -> torch.Tensor:
        """A copy, so that writing to it never makes a mapped file's pages this process's own."""
        value = self._stand_ins[parameter]() if parameter in self._stand_ins else parameter.data
        return value.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    @contextmanager
    def widened(self, layer: torch.nn.Module) -> Iterator[None]:
        kept = {parameter: parameter.data for parameter in layer.parameters()}
        for parameter in kept:
            parameter.data = self._wide(parameter)
        try:
            yield
        finally:
            for parameter, data in kept.items():
                parameter.data = data

    def outputs(self, ids: torch.Tensor, between: Callable[[], None]) -> torch.Tensor:
        """[tokens, logits], or an encoder's hidden states."""

        def before(layer: torch.nn.Module, inputs: Any) -> None:
            between()
            present.enter_context(self.widened(layer))

        with ExitStack() as hooks, ExitStack() as present:
            for layer in self.named.values():
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(lambda *_: present.close()))
            more = {"decoder_input_ids": ids[None]} if self._model.config.is_encoder_decoder else {}
            return self._model(input_ids=ids[None], use_cache=False, **more)[0][0]
