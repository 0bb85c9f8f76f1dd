"""What the generator must know of a model in order to batch it. It is read from the config and the class."""

import inspect
import math
from dataclasses import dataclass

from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from loraworks.generation.cache import empty_cache
from loraworks.generation.requests import LanguageModel
from loraworks.models.base import unwrapped


@dataclass(frozen=True)
class Traits:
    arguments: frozenset[str]  # of its `forward`
    token_bytes: int  # the size of one token's keys and values
    rows_can_move: bool  # from one cache to another, so that requests can join a running batch
    can_be_padded: bool
    max_padded_length: float  # past this, a row's result would depend on its padding or on the other rows
    is_recurrent: bool
    keeps_state_itself: bool  # in its modules, so that it can run only one batch at a time

    @classmethod
    def of(cls, model: LanguageModel) -> "Traits":
        base = unwrapped(model)
        config, text = base.config, base.config.get_text_config(decoder=True)
        arguments = frozenset(inspect.signature(base.forward).parameters)
        has_usual_cache = "cache" in arguments and base._supports_default_dynamic_cache()
        cache = empty_cache(config) if has_usual_cache and not config.is_encoder_decoder else None
        layers = cache.layers if cache else []
        is_recurrent = any(isinstance(layer, LinearAttentionLayer) for layer in layers)
        has_no_positions = is_recurrent and not any(isinstance(layer, DynamicLayer) for layer in layers)
        keeps_state = hasattr(base.base_model, "_setup_cache")  # as RecurrentGemma does
        ignores_padding = config.is_encoder_decoder or has_no_positions or "position_ids" in arguments
        can_be_padded = ignores_padding and not keeps_state
        return cls(
            arguments,
            token_values(text) * base.dtype.itemsize,
            rows_can_move=bool(layers) and can_be_padded,
            can_be_padded=can_be_padded,
            max_padded_length=_max_padded_length(text),
            is_recurrent=is_recurrent,
            keeps_state_itself=keeps_state,
        )


def token_values(config: PreTrainedConfig) -> int:
    """Count the values that are cached for a token, as if every layer had attention."""

    def of_layer(layer: PreTrainedConfig) -> int:
        heads = getattr(layer, "num_attention_heads", None) or 1
        size = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
        return 2 * (getattr(layer, "num_key_value_heads", None) or heads) * (size or width // heads)

    width = getattr(config, "hidden_size", 1024)
    return sum(map(of_layer, config.per_layer_config))


def _max_padded_length(config: PreTrainedConfig) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # it changes its frequencies for the whole batch
        return rope["original_max_position_embeddings"]
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 then scales queries by their column
        return config.floor_scale - 1
    return math.inf
