"""Checking and resolving the settings that depend on the base model or on the kind of data."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from loraworks.data.records.feedback import BAD, GOOD
from loraworks.errors import ModelError, SpecError
from loraworks.hub.families import vision_family
from loraworks.hub.modality import refuse_image_settings
from loraworks.hub.quantization import StoredQuantization, stored_quantization, with_stored_quantization
from loraworks.hub.vocabulary import architecture
from loraworks.memory.parameters import ParameterCounts
from loraworks.models.adapter import attach_adapter
from loraworks.models.base import meta_model
from loraworks.models.sharding import shardable
from loraworks.models.targets import linear_layers, notes_on_ignored_names
from loraworks.spec import Spec, Tag
from loraworks.spec.objectives import OBJECTIVES, Rows, objectives_with

_UNBALANCED = 2  # the ratio between the total weights of good and bad answers that gets a note


class CheckedModel(NamedTuple):
    spec: Spec  # with the `quantization` that the base will really have
    parameter_counts: ParameterCounts
    notes: list[str]


def check_model(spec: Spec, config: PreTrainedConfig) -> CheckedModel:
    """Refuse the settings that do not suit the model, and count its parameters. No weights are loaded."""
    refuse_image_settings(spec)
    spec, notes = with_stored_quantization(spec, stored := stored_quantization(config.to_dict()))
    base = meta_model(spec.base_reference, config)
    _check_architecture(spec, config)
    notes += notes_on_ignored_names(spec, base)

    in_layers = 0 if spec.unshardable() else sum(parameter.numel() for parameter in shardable(base))
    quantizable = _count_quantizable(base, stored)
    with torch.random.fork_rng([]):
        counts = ParameterCounts.of(attach_adapter(spec, base, []), in_layers, quantizable)
    return CheckedModel(spec, counts, notes)


def frozen_weight_bytes(spec: Spec, config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """Return the memory that the base takes with no adapter."""
    spec, _ = with_stored_quantization(spec, stored := stored_quantization(config.to_dict()))
    base = meta_model(spec.base_reference, config).requires_grad_(False)
    counts = ParameterCounts.of(base, quantizable=_count_quantizable(base, stored))
    return counts.bytes_by_part(spec, dtype)["weights"]


def _check_architecture(spec: Spec, config: PreTrainedConfig) -> None:
    kind = architecture(config)
    model = f"{spec.base_model}, which is an {kind.replace('_', '-')}"
    refused = spec.refused_by(Tag[kind.upper()])
    refused += ["train_on"] if kind == "encoder_decoder" and spec.train_on == "all" else []
    refused += (
        ["next_token_weight"] if kind == "encoder" and spec.next_token_weight not in ("auto", 0) else []
    )
    if (objective := spec.requested_objective()) != "auto" and Tag[kind.upper()] not in OBJECTIVES[
        objective
    ].models:
        raise SpecError(f"objective={objective} does not apply to {model}. Use a decoder.", "objective")
    for name in refused:
        raise SpecError(f"{name} does not apply to {model}. Leave it out, or use a decoder.", name)
    for name in filter(spec.differs, ("train_vision", "max_image_pixels")):
        try:
            vision_family(config, spec.base_model)
        except ModelError:
            raise SpecError(
                f"{name} is set, but {spec.base_model} takes no pictures here. Leave it out.", name
            ) from None
    if spec.router_loss_weight not in ("auto", 0) and not _has_balance_loss(config):
        raise SpecError(
            f"router_loss_weight is set, but {spec.base_model} has no balance loss. Leave it out.",
            "router_loss_weight",
        )


def _count_quantizable(base: PreTrainedModel, stored: StoredQuantization | None) -> int:
    """Count the weights that bitsandbytes has quantised, or would quantise."""
    if stored and not stored.stays_quantized:
        return 0
    skipped = stored.skipped_modules if stored else ()
    layers = (name for name in linear_layers(base) if not any(f".{part}." in f".{name}." for part in skipped))
    return sum(base.get_submodule(name).weight.numel() for name in layers)


def _has_balance_loss(config: PreTrainedConfig) -> bool:
    """Say whether the model has routers with a load-balancing loss.

    A dense model may share its config class with mixtures of experts, and then has zero experts.
    """
    text = config.get_text_config()
    counts = [
        getattr(text, "num_experts_per_tok", 0),
        getattr(text, "num_local_experts", 1),
        getattr(text, "num_experts", 1),
    ]
    return architecture(config) == "decoder" and hasattr(text, "router_aux_loss_coef") and all(counts)


def notes_on_labels(spec: Spec, counts: Mapping[str, int]) -> list[str]:
    """Point out that one of KTO's two kinds of answer far outweighs the other."""
    if not (counts[GOOD] and counts[BAD]):
        return []
    ratio = spec.desirable_weight * counts[GOOD] / (spec.undesirable_weight * counts[BAD])
    if 1 / _UNBALANCED <= ratio <= _UNBALANCED:
        return []
    name, factor = ("undesirable_weight", ratio) if ratio > 1 else ("desirable_weight", 1 / ratio)
    return [
        f"With {counts[GOOD]:,} good and {counts[BAD]:,} bad answers, one kind has {factor:.1f} times the "
        f"other's weight in KTO's loss. To balance them, set {name}={getattr(spec, name) * factor:.3g}."
    ]


def with_loss_weights(spec: Spec, config: PreTrainedConfig) -> Spec:
    """Return the spec with each loss's weight as a number. The routers' stays `auto` if there are none.

    Its objective must have been resolved from the data.
    """
    spec.check_head_settings()
    objective = OBJECTIVES[spec.objective]
    if name := spec.of_another_objective():
        owner = objectives_with(name)[0]
        if (rows := OBJECTIVES[owner].rows) is objective.rows:
            problem = f"the objective is {spec.objective}. Set objective={owner}, or leave it out"
        elif rows is Rows.PROMPTS:
            problem = "there is no grader. Set one to train with GRPO, or leave it out"
        else:
            problem = f"the data has no {rows.value}. Leave it out"
        raise SpecError(f"{name} is set, but {problem}.", name)
    if spec.next_token_weight == 0 and not (spec.heads or objective.module):
        raise SpecError(
            "next_token_weight is 0 and there are no heads, so nothing would be learnt. Change one.",
            "next_token_weight",
        )
    usual = 0.0 if architecture(config) == "encoder" else objective.next_token_weight
    router = spec.router_loss_weight if _has_balance_loss(config) else "auto"
    if objective.rows is Rows.PROMPTS:  # the routers' loss would need a backward pass of every answer
        router = router or "auto"
    elif _has_balance_loss(config) and router == "auto":
        router = float(config.get_text_config().router_aux_loss_coef or 0)
    next_token = usual if spec.next_token_weight == "auto" else spec.next_token_weight
    return spec.model_copy(update={"next_token_weight": next_token, "router_loss_weight": router})
