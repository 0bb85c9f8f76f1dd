"""Loading a base model with transformers, and finding its layers and embeddings."""

from typing import Any, Literal

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto

from loraworks.errors import ModelError
from loraworks.hub.download import Pretrained, download
from loraworks.hub.kernels import refusing_hub_kernels, without_hub_kernels
from loraworks.hub.loading import loading
from loraworks.hub.quantization import stored_quantization
from loraworks.hub.references import trusted
from loraworks.hub.vocabulary import Vocabulary, architecture
from loraworks.models.bitsandbytes_import import import_bitsandbytes
from loraworks.models.multimodal import ModelParts, is_multimodal, text_stack
from loraworks.models.quantized import detach_from_files, prepare_quantized_layers, quantization_config

_CLASSES = {"decoder": AutoModelForCausalLM, "encoder": AutoModel, "encoder_decoder": AutoModelForSeq2SeqLM}


def model_class(config: PreTrainedConfig) -> Any:
    """Return the `Auto` class that loads a checkpoint. For a decoder, that gives the class that it names."""
    kind = architecture(config)
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    # For some multimodal families, AutoModelForCausalLM has no class, or one that drops the vision tower.
    causal_is_published = causal in (whole, *(config.architectures or ()))
    if kind == "decoder" and is_multimodal(config) and whole and not causal_is_published:
        return AutoModelForImageTextToText
    return _CLASSES[kind]


def meta_model(name: str, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Build the model with no weights, so that mistakes show before gigabytes are downloaded."""
    auto = model_class(config)
    own_code = getattr(config, "auto_map", {}).get(auto.__name__)
    if type(config) not in auto._model_mapping and not own_code:
        raise ModelError(
            f'base_model "{name}" is a {config.model_type} model, not a language model. Use a decoder such '
            "as Llama, an encoder such as BERT, or an encoder-decoder such as T5.",
            "base_model",
        )
    with loading(name, "architecture"), refusing_hub_kernels(name), torch.device("meta"):
        config = without_hub_kernels(config)
        if own_code and trusted(name):  # `from_config` would take that code from the main branch
            source = download(name)
            own_class: Any = get_class_from_dynamic_module(own_code, source.name, **source.options)
            return own_class._from_config(config, dtype=dtype)
        return auto.from_config(config, dtype=dtype, trust_remote_code=False)


def load_pretrained(
    name: str, source: Pretrained, layers: int | None = None, **options: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Call `from_pretrained` on `source`, which holds the model `name` or one that was made from it.

    No kernel is downloaded. Returns the model, and transformers' lists of missing and unexpected weights.
    With `layers`, the language model has only that many, which is enough to run a vision tower.
    """
    with refusing_hub_kernels(name):
        config = AutoConfig.from_pretrained(source.name, **source.options)
        if layers:
            config.get_text_config().num_hidden_layers = layers
        # Only eager attention soft-caps its scores.
        attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
        return model_class(config).from_pretrained(
            source.name,
            config=without_hub_kernels(config),
            attn_implementation=attention,
            use_kernels=False,
            use_safetensors=True,
            output_loading_info=True,
            **source.options,
            **options,
        )


def load_base(
    name: str,
    config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype | Literal["auto"],
    quantization: str = "none",
    layers: int | None = None,
) -> PreTrainedModel:
    """Load a model's weights. A checkpoint that bitsandbytes has already quantised stays as it is stored."""
    import_bitsandbytes()  # before transformers does, for a checkpoint that is stored quantised
    quantizer = quantization_config(quantization, device, dtype)
    options = (
        {"quantization_config": quantizer} if quantizer and not stored_quantization(config.to_dict()) else {}
    )
    with loading(name, "weights"):
        model, found = load_pretrained(
            name, download(name, weights=True), layers, dtype=dtype, device_map={"": device}, **options
        )
    if missing := sorted(found["missing_keys"]) if layers else _missing_weights(model, found["missing_keys"]):
        raise ModelError(
            f'base_model "{name}" has no weights for {missing[0]}, which would be random. Use a whole '
            "checkpoint of a language model.",
            "base_model",
        )
    prepare_quantized_layers(model, model.dtype if dtype == "auto" else dtype)
    if quantizer:
        detach_from_files(model)
    if device.type != "cpu" and model.can_generate():
        # If a checkpoint asks for a static cache, generate() compiles the model on a GPU, for each new size.
        model.generation_config.cache_implementation = None
    return model


def _missing_weights(model: PreTrainedModel, missing: set[str]) -> list[str]:
    """Return those that matter. Nothing reads an encoder's pooler, and text never reaches a tower."""
    parts = ModelParts.of(model)
    return sorted(name for name in missing if not (name.startswith("pooler.") or parts.in_tower(name)))


@torch.no_grad()
def add_new_tokens(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    """Give each new token an embedding: the mean of those of the tokens that it used to be split into."""
    if vocabulary.spellings and vocabulary.size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(vocabulary.size, mean_resizing=False)
    for embedding in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for token, spelling in vocabulary.spellings.items():
            embedding.weight[token] = embedding.weight[spelling].mean(0)


@torch.no_grad()
def is_untrained_token(base: PreTrainedModel, vocabulary: Vocabulary, token: int) -> bool:
    """Say whether the base cannot generate this token, however its layers are adapted.

    Tokens that pre-training never saw end up with output rows that are zero, or all alike, so the
    logit of one cannot rise above the others'.
    """
    if token in vocabulary.stop_ids:
        return False
    weight = base.get_output_embeddings().weight
    row = weight[token].float()
    if row.norm() < 0.02 * weight[:1024].float().norm(dim=1).median():
        return True
    alike = sum(
        int((torch.cosine_similarity(rows.float(), row[None]) > 0.995).sum()) for rows in weight.split(1024)
    )
    return alike > 1


def unwrapped(model: PeftModel | PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model, with any adapter's layers still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def last_outputs(model: PeftModel | PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    """Return the logits, or an encoder's last hidden states, by which two models can be compared."""
    kind = architecture(model.config)
    if kind == "encoder":
        return model(input_ids=ids).last_hidden_state.float()
    targets = {"decoder_input_ids": ids} if kind == "encoder_decoder" else {}
    return model(input_ids=ids, use_cache=False, **targets).logits.float()


def layers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the language model's transformer layers, from the first to the last."""
    stack = text_stack(model) if is_multimodal(model.config) else model
    return [module for module in stack.modules() if is_layer(model, module)]


def tower_layers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    parts = ModelParts.of(model)
    return [
        module for name, module in model.named_modules() if parts.in_tower(name) and is_layer(model, module)
    ]


def is_layer(model: torch.nn.Module, module: torch.nn.Module) -> bool:
    names = [name for name in getattr(model, "_no_split_modules", None) or () if "Embed" not in name]
    # FSDP gives each sharded layer a subclass of the class that is named.
    return isinstance(module, GradientCheckpointingLayer) or any(
        kind.__name__ in names for kind in type(module).__mro__
    )
