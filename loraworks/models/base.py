"""The frozen base model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto

from loraworks.errors import ModelError
from loraworks.models.hub import loading, location


def skeleton(name: str, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The model with no weights, so that faults show before gigabytes are fetched."""
    kind = config.model_type
    reads_both_ways = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if (
        kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or reads_both_ways
        or config.is_encoder_decoder
    ):
        raise ModelError(
            f'base_model "{name}" is a {kind} model, not a causal language model. Use a decoder, such as '
            "Llama, Qwen or GPT-2.",
            "base_model",
        )
    with loading(name, "architecture"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            type(config).from_dict(config.to_dict()), dtype=dtype, trust_remote_code=False
        )


def load_base(name: str, config: Any, device: torch.device, dtype: torch.dtype | Literal["auto"]) -> Any:
    # Only eager attention soft-caps its scores.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    with loading(name, "weights"):
        model, found = AutoModelForCausalLM.from_pretrained(
            location(name),
            dtype=dtype,
            device_map={"": device},
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(found["missing_keys"]):
        raise ModelError(
            f'base_model "{name}" has no weights for {missing[0]}, which would be random. Use a whole '
            "checkpoint of a causal language model.",
            "base_model",
        )
    return model


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The language model's, from the first to the last."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model  # type: ignore[operator]
    return [module for module in decoder.modules() if is_layer(model, module)]


def set_checkpointing(model: torch.nn.Module, count: int) -> None:
    """Of the first `count` layers, whose backward comes when the others' activations have been freed.

    transformers checkpoints only in training mode, which would also turn the base's dropout on.
    """
    for index, layer in enumerate(layers_of(model)):
        vars(layer).pop("forward", None)
        if index < count:
            layer.forward = partial(_recomputed, layer.forward)


def is_layer(model: torch.nn.Module, module: torch.nn.Module) -> bool:
    names = getattr(model, "_no_split_modules", None) or ()
    # Sharding gives a layer a class of its own, made from the one that is named.
    return isinstance(module, GradientCheckpointingLayer) or any(
        kind.__name__ in names for kind in type(module).__mro__
    )


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant form would cut the gradient wherever a layer's input is frozen.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
