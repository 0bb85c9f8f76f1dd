"""Estimating and lowering the memory of a language model's activations."""

from collections.abc import Sequence

import torch

from loraworks.data.tokens.examples import Example
from loraworks.engine.task import ActivationMemory
from loraworks.fast.path import FastPath
from loraworks.formats.plan import MemorySavings
from loraworks.inference.text_model import TextModel
from loraworks.memory.activations import Activations, further_savings
from loraworks.models.base import layers_of, tower_layers_of, unwrapped
from loraworks.models.checkpointing import checkpoint_first
from loraworks.spec import Spec
from loraworks.system import host
from loraworks.system.torchrun import torchrun_rank
from loraworks.tasks.text.tracing import from_sizes, trace, with_tower

_SHARE_OF_HOST_MEMORY = 0.8  # of what is free, for offloaded activations. Pinned memory cannot be swapped.


class TextMemory(ActivationMemory):
    def __init__(self, spec: Spec, model: TextModel) -> None:
        self._spec, self._model, self._offloading = spec, model, False
        self.layers = len(layers_of(unwrapped(model.model)))
        if spec.train_vision is True and spec.use_gradient_checkpointing is not False:
            tower = tower_layers_of(unwrapped(model.model))  # it reads many patches for each token
            checkpoint_first(tower, len(tower))

    def estimate(self, examples: Sequence[Example], *, traced: bool, tiled: bool = False) -> Activations:
        config, path = self._model.vocabulary.config, self._model.path
        if traced:
            return trace(self._spec, config, path.dtype, examples, path.parts, tiled)
        of_text = from_sizes(config, path.dtype, path.cost(examples), path.parts)
        return with_tower(of_text, self._spec, config, path.dtype, examples)

    def apply(self, savings: MemorySavings) -> None:
        layers, self._offloading = layers_of(unwrapped(self._model.model)), savings.offload_activations
        checkpoint_first(layers, savings.checkpointed_layers, savings.offload_activations)
        if isinstance(path := self._model.path, FastPath):
            path.mlp_options.tiled = savings.tiled_mlp

    def further_savings(self, examples: Sequence[Example]) -> list[MemorySavings]:
        path, inputs = self._model.path, self.layers * self.estimate(examples, traced=False).layer_input
        host_has_room = inputs * torchrun_rank().local_size <= _SHARE_OF_HOST_MEMORY * host.free_memory()
        offload = self._model.model.device.type == "cuda" and host_has_room
        return further_savings(
            self.layers, offload=offload, tile=isinstance(path, FastPath) and path.has_fused_mlps
        )

    def wait_for_offloading(self) -> None:
        """Keep the host from running ahead of the GPU, and pinning more memory before the last is free."""
        if self._offloading:
            torch.cuda.synchronize(self._model.model.device)
