"""Measuring a language model's activations, by running it on tensors that have shapes but no data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import mean

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.data.tokens.pictures import merged
from loraworks.errors import first_line
from loraworks.fast.backend import traced_backend
from loraworks.fast.forward import RequestedOutputs
from loraworks.fast.layers import join_weights
from loraworks.fast.parts import NO_PARTS, Part, Parts, possible_parts
from loraworks.fast.path import FastPath, ForwardPath, PlainPath, joins_projections, token_count
from loraworks.fast.recurrent.hook import has_unhooked_state
from loraworks.hub.vocabulary import architecture
from loraworks.memory.activations import Activations, AllocationCounter, AttentionAsFlash
from loraworks.models.adapter import attach_adapter
from loraworks.models.base import layers_of, meta_model
from loraworks.models.dropout import DropoutContext, seed_dropout
from loraworks.spec import Spec
from loraworks.tasks.text.teacher_logits import log_probabilities_of

log = logging.getLogger(__name__)

LayerKind = frozenset[type]  # the classes of a layer's modules, which tell a hybrid's layers apart


def expected_parts(spec: Spec, config: PreTrainedConfig) -> Parts:
    """Predict which parts of the fast path will pass their check, without any weights."""
    if not spec.fast_path:
        return NO_PARTS
    base = meta_model(spec.base_reference, config)
    parts = possible_parts(base, spec.dropout > 0)
    return parts - {Part.PACKING, Part.PREFIX_SHARING} if has_unhooked_state(base) else parts


def trace(
    spec: Spec,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    examples: Sequence[Example],
    parts: Parts,
    tiled: bool = False,
) -> Activations:
    """Measure one micro-batch's activations on the spec's device, where `auto` means a recent GPU."""
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            of_text = _trace(spec, config, dtype, examples, parts, tiled)
    except Exception as error:  # as when a router's choice depends on the data
        log.debug("The model cannot be traced (%s), so its sizes alone are used.", first_line(error))
        of_text = from_sizes(config, dtype, token_count(examples, parts), parts)
    return with_tower(of_text, spec, config, dtype, examples)


def with_tower(
    of_text: Activations,
    spec: Spec,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    examples: Sequence[Example],
) -> Activations:
    """Add what a trained vision tower or projector keeps of these examples' pictures, from its sizes."""
    patches = [picture.layout.patches for picture in merged(each.pictures for each in examples).values()]
    if not (spec.train_vision and patches):
        return of_text
    vision = config.vision_config
    width, layers = vision.hidden_size, getattr(vision, "num_hidden_layers", None) or vision.depth
    values, of_layer = 4 * width * sum(patches), 16 * width + 5 * vision.intermediate_size
    if spec.train_vision is True and spec.use_gradient_checkpointing is False:
        values += layers * of_layer * sum(patches)
    elif spec.train_vision is True:
        values += layers * width * sum(patches) + of_layer * max(patches)
    return replace(of_text, temporary=of_text.temporary + values * dtype.itemsize)


def _trace(
    spec: Spec,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    examples: Sequence[Example],
    parts: Parts,
    tiled: bool,
) -> Activations:
    base = meta_model(spec.base_reference, config, dtype)
    kinds = [_kind(layer) for layer in layers_of(base)]
    _drop_repeated_layers(base)
    traced_kinds = [_kind(layer) for layer in layers_of(base)]
    model, counter, totals = attach_adapter(spec, base, []), AllocationCounter(), list[int]()
    seed_dropout(model, spec.dropout, dropout := DropoutContext(0), spec.device)
    path: ForwardPath = PlainPath(model, dropout, dtype)
    if parts:
        if joins_projections(dropout.drops, dropout.hashed):
            join_weights(model)
        path = FastPath(model, dropout, dtype, traced_backend(spec, config, dtype), parts)
        path.mlp_options.tiled = tiled
    path.activate()
    for layer in layers_of(base):
        layer.register_forward_hook(lambda *_: totals.append(counter.now))
    with AttentionAsFlash(), counter:
        _like_the_loss(spec, config, path, sequences_of(examples)).sum().backward()

    by_kind = _kept_by_kind(traced_kinds, totals)
    kept = int(mean(by_kind[kind] for kind in kinds))
    layer_input = path.cost(examples) * config.get_text_config().hidden_size * dtype.itemsize
    temporary = max(0, counter.peak - sum(by_kind[kind] for kind in traced_kinds))
    temporary += max(by_kind.values()) - kept  # with checkpointing, the largest layer sets the peak
    if isinstance(path, FastPath):
        # The other layers' adapters are joined too, and their gradients replace what the layers kept.
        joined = path.workspace.matrices.nbytes() // len(traced_kinds)
        temporary += (len(kinds) - len(traced_kinds)) * (joined + max(0, joined - layer_input))
    return Activations(len(kinds), kept, layer_input, temporary, traced=True)


def _like_the_loss(
    spec: Spec, config: PreTrainedConfig, path: ForwardPath, sequences: list[Example]
) -> torch.Tensor:
    """Run a forward pass that keeps what the job's loss would."""
    if architecture(config) == "encoder":
        return path.run(sequences, 0, RequestedOutputs(losses=False, hidden=True)).hidden
    if not spec.teacher_model:
        return path.run(sequences, 0, RequestedOutputs()).losses

    def like_distillation(logits: torch.Tensor, _: slice) -> torch.Tensor:
        tokens = logits.new_zeros(len(logits), 1, dtype=torch.long)
        return log_probabilities_of(tokens, logits / spec.distill_temperature).sum(1)

    output = path.run(sequences, 0, RequestedOutputs(losses=False, logits=True))
    return output.map_logits(output.predicting_rows(sequences), like_distillation)


def _kind(layer: torch.nn.Module) -> LayerKind:
    return frozenset(map(type, layer.modules()))


def _drop_repeated_layers(base: PreTrainedModel) -> None:
    """Keep only enough layers to have one of each kind between the first and the last.

    Those two are not typical: the first needs no gradient for its input, and the last skips rows.
    """
    layers = set(layers_of(base))
    for stack in [m for m in base.modules() if isinstance(m, torch.nn.ModuleList) and layers & set(m)]:
        own = [_kind(layer) for layer in stack]
        del stack[max((own.index(kind, 1) for kind in own[1:]), default=0) + 2 :]


def _kept_by_kind(kinds: list[LayerKind], totals: list[int]) -> dict[LayerKind, int]:
    """Return the bytes that each kind of layer keeps, from the bytes in use after each traced layer."""
    sizes = [after - before for before, after in pairwise([0, *totals])]
    measured = list(zip(kinds, sizes, strict=False))  # a layer that runs twice is counted once
    # The earliest layer of a kind is the one that counts, but the very first only if it is alone of its kind.
    return dict([measured[0], *reversed(measured[1:])])


def from_sizes(config: PreTrainedConfig, dtype: torch.dtype, tokens: int, parts: Parts) -> Activations:
    """Estimate the activations from the model's sizes alone, erring on the high side."""
    text = config.get_text_config()
    hidden, inner = text.hidden_size, getattr(text, "intermediate_size", None)
    kept = tokens * dtype.itemsize * (16 * hidden + 5 * (inner if isinstance(inner, int) else 4 * hidden))
    logits = min(tokens, 256 if Part.CHUNKED_LOSS in parts else tokens) * text.vocab_size * 16
    layers = getattr(text, "num_hidden_layers", 1)
    return Activations(layers, kept, tokens * hidden * dtype.itemsize, kept + logits, traced=False)
