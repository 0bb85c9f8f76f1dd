"""A model's config as GGUF's hyperparameters. What llama.cpp would compute differently is refused."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from loraworks.errors import ModelError
from loraworks.hub.families import GgufFamily, gguf_family

# llama.cpp's YaRN has these values, and no others can be stored for it.
_YARN = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "mscale": None, "truncate": True}
# llama.cpp knows Gemma 3 27B by its number of layers, and scales its queries by another rule.
_GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    family: GgufFamily
    config: PreTrainedConfig  # of the language model
    is_multimodal: bool

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Architecture":
        text = config.get_text_config()
        found = cls(gguf_family(config.model_type), text, text is not config)
        if setting := found._unsupported_setting():
            raise ModelError(
                f"This {found.family.name} model cannot be exported as GGUF, because llama.cpp would not "
                f"follow the {setting} in its config.json. Serve it with transformers or vLLM.",
                "base_model",
            )
        return found

    @property
    def head_size(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def context(self) -> int:
        """The longest sequence on which llama.cpp computes what transformers does."""
        longest = int(self.config.max_position_embeddings)
        return longest if self.family.full_attention_every else min(longest, self._window or longest)

    @property
    def query_scale(self) -> float:
        """What the queries must be multiplied by, for llama.cpp's fixed scale to give the config's."""
        config = self.config
        if not (scalar := getattr(config, "query_pre_attn_scalar", None)):
            return 1
        is_27b = config.num_hidden_layers == _GEMMA3_27B_LAYERS
        return math.sqrt(
            (config.hidden_size // config.num_attention_heads if is_27b else self.head_size) / scalar
        )

    def rope_factors(self) -> torch.Tensor | None:
        """Return what each rotary frequency is divided by, which is how GGUF stores Llama 3's scaling."""
        if self._rope["rope_type"] != "llama3":
            return None
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
        return self._rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size) / scaled

    def notes(self) -> list[str]:
        notes = ["The file has the language model only, so it reads no images."] if self.is_multimodal else []
        if self.context < self.config.max_position_embeddings:
            notes.append(
                f"llama.cpp has no sliding window for {self.family.name}, so the file's context length is "
                f"the window's {self.context:,} tokens. Within that length, the window has no effect."
            )
        return notes

    def write(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self._rope
        writer.add_context_length(self.context)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        # Dynamic scaling begins only past the context length, so it needs no entry.
        if rope["rope_type"] in ("linear", "yarn"):
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"] or config.max_position_embeddings / original)
            if rope["rope_type"] == "yarn":
                writer.add_rope_scaling_orig_ctx_len(original)
        if self.family.full_attention_every:
            local = config.rope_parameters.get("sliding_attention", rope)["rope_theta"]
            writer.add_sliding_window(config.sliding_window)
            writer.add_rope_freq_base_swa(local)
            writer.add_float32(f"{self.family.architecture}.rope.local.freq_base", local)  # Ollama's name
        if limit := getattr(config, "final_logit_softcapping", None):
            writer.add_final_logit_softcapping(limit)

    @property
    def _rope(self) -> dict[str, Any]:
        """The rotary settings, which are those of the layers with full attention if there are two kinds."""
        return self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    @property
    def _window(self) -> int | None:
        has_window = "sliding_attention" in (
            getattr(self.config, "layer_types", None) or ["sliding_attention"]
        )
        return getattr(self.config, "sliding_window", None) if has_window else None

    def _unsupported_setting(self) -> str | None:
        config, family, rope = self.config, self.family, self._rope
        activation = "hidden_activation" if hasattr(config, "hidden_activation") else "hidden_act"
        every, local = family.full_attention_every, config.rope_parameters.get("sliding_attention", {})
        flags = ["attn_logit_softcapping", "use_bidirectional_attention"]
        flags += [] if family.takes_biases else ["attention_bias", "mlp_bias"]
        faults = {name: getattr(config, name, None) for name in flags} | {
            activation: getattr(config, activation) != family.activation,
            f'rope_type "{rope["rope_type"]}"': rope["rope_type"] not in family.rope_types,
            "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
            "rope scaling of the sliding layers": local.get("rope_type", "default") != "default",
            "layer_types": every
            and any(
                (kind == "full_attention") != (number % every == 0)
                for number, kind in enumerate(config.layer_types, 1)
            ),
        }
        if rope["rope_type"] == "yarn":
            faults |= {name: rope.get(name) not in (None, usual) for name, usual in _YARN.items()}
        return next((name for name, fault in faults.items() if fault), None)
