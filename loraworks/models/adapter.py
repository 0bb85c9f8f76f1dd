"""Putting a new PEFT LoRA adapter on a base model, and turning it off again."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from loraworks.errors import SpecError, first_line
from loraworks.hub.vocabulary import architecture
from loraworks.models.bitsandbytes_import import import_bitsandbytes
from loraworks.models.initial_adapter import initial_config
from loraworks.models.multimodal import PEFT_PREFIX, ModelParts, is_within
from loraworks.models.saved_adapter import config_for
from loraworks.models.targets import (
    check_patterns,
    check_trained_rows,
    pattern_expressions,
    resolve_modules_to_save,
    resolve_targets,
)
from loraworks.models.vision import trained_towers
from loraworks.spec import Spec

Biases = list[tuple[torch.nn.Parameter, torch.Tensor]]  # each bias, with the value that the base gave it

ADAPTER_NAME = "default"
_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder": "FEATURE_EXTRACTION", "encoder_decoder": "SEQ_2_SEQ_LM"}


def attach_adapter(spec: Spec, base: PreTrainedModel, token_rows: list[int]) -> PeftModel | PreTrainedModel:
    """Return the model to train: `base` with an adapter, or `base` itself for `method: full`.

    `token_rows` are the tokens whose embeddings are trained too. The model stays in evaluation mode, which
    keeps the base's dropout off. The adapter's dropout is `SeededDropout`, which does not depend on the mode.
    """
    parts, towers = ModelParts.of(base), trained_towers(base, spec.train_vision)
    model = base if spec.method == "full" else _with_lora(spec, base, parts, token_rows)
    for name, parameter in model.named_parameters():
        if parts.in_tower(name) and not any(
            is_within(name.removeprefix(PEFT_PREFIX), each) for each in towers
        ):
            parameter.requires_grad_(False)
    if towers and not any(p.requires_grad and parts.in_tower(name) for name, p in model.named_parameters()):
        raise SpecError(
            "train_vision is set, but the initial adapter has nothing on those modules. Leave one out.",
            "train_vision",
        )
    return model.eval()


def _with_lora(spec: Spec, base: PreTrainedModel, parts: ModelParts, token_rows: list[int]) -> PeftModel:
    import_bitsandbytes()
    if folder := spec.initial_adapter:
        config = config_for(base, folder, initial_config(folder))
    else:
        config = _new_config(spec, base, parts, token_rows)
    config.lora_dropout, config.revision = spec.dropout, spec.base_model_revision
    torch.manual_seed(spec.seed)
    try:
        # PEFT warns that GPT-2's layers are transposed, and then handles that itself.
        with warnings.catch_warnings(action="ignore"):
            model = get_peft_model(base, config)
    except (ValueError, TypeError) as error:
        setting = "initial_adapter" if spec.initial_adapter else "target_modules"
        raise SpecError(
            f"No adapter can go on these modules: {first_line(error)}. Change {setting}.", setting
        ) from None
    if not spec.initial_adapter:
        check_patterns(spec, _adapted_names(base), parts)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if spec.train_biases != "none" and not any(name.endswith(".bias") for name in trained):
        raise SpecError(
            f"train_biases is set, but {spec.base_model} has no biases there. Leave it out.", "train_biases"
        )
    for parameter in trained.values():
        parameter.data = parameter.data.float()
    # On a CPU, a layer norm takes an fp32 bias or input only with an fp32 weight, even under autocast.
    for module in model.modules() if config.bias != "none" or config.modules_to_save else ():
        if isinstance(module, torch.nn.LayerNorm):
            module.float()
    return model


def _new_config(spec: Spec, base: PreTrainedModel, parts: ModelParts, token_rows: list[int]) -> LoraConfig:
    modules_to_save, targets = resolve_modules_to_save(spec, base), resolve_targets(spec, base)
    alpha = int(spec.alpha) if float(spec.alpha).is_integer() else spec.alpha
    ranks = pattern_expressions(spec, "rank_pattern", parts)
    alphas = pattern_expressions(spec, "alpha_pattern", parts)
    if any(name.endswith("gate_up_proj") for name in targets.target_parameters or ()):
        # This weight holds two projections. When PEFT loads such an adapter it doubles the rank, by this key.
        key = r".*\.gate_up_proj"
        ranks[key], alphas[key] = 2 * spec.rank, 2 * alpha
    return LoraConfig(
        task_type=_TASK_TYPES[architecture(base.config)],
        r=spec.rank,
        lora_alpha=alpha,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        use_dora=spec.use_dora,
        use_rslora=spec.use_rslora,
        bias=spec.train_biases,
        modules_to_save=modules_to_save or None,
        trainable_token_indices=_token_indices(spec, base, token_rows, modules_to_save),
        **asdict(targets),
    )


def _adapted_names(base: PreTrainedModel) -> list[str]:
    """Return the names of the adapted modules and fused experts, as patterns are matched against them."""
    return [
        ".".join(filter(None, (name.replace(".base_layer", ""), getattr(module, "parameter_name", None))))
        for name, module in base.named_modules()
        if isinstance(module, LoraLayer)
    ]


def _token_indices(
    spec: Spec, base: PreTrainedModel, rows: list[int], modules_to_save: list[str]
) -> list[int] | dict[str, list[int]] | None:
    """Return PEFT's `trainable_token_indices`, for those embeddings that are not trained in full."""
    embeddings = [each for each in (base.get_input_embeddings(), base.get_output_embeddings()) if each]
    names = [name for name, module in base.named_modules() if any(module is each for each in embeddings)]
    frozen = [name for name in names if not name.endswith(tuple(modules_to_save))]
    if not rows or not frozen:
        return None
    check_trained_rows(spec, frozen)
    if frozen == names and embeddings[0].weight is embeddings[-1].weight:
        return rows
    return dict.fromkeys(frozen, rows)


def notes_on_untrained_modules(model: PeftModel | PreTrainedModel) -> list[str]:
    """Name the adapted modules whose B matrix is still zero after training."""
    untrained = [
        name.removeprefix(PEFT_PREFIX).partition(".lora_B.")[0]
        for name, parameter in model.named_parameters()
        if ".lora_B." in name and parameter.requires_grad and not parameter.any()
    ]
    if not untrained:
        return []
    others = f" and {len(untrained) - 1} more" if len(untrained) > 1 else ""
    return [
        f"The adapter has no effect on {untrained[0]}{others}, where training changed nothing. If the model "
        "never runs these modules on text, leave them out of target_modules."
    ]


def own_biases(base: PreTrainedModel) -> Biases:
    """Record the base's biases. An adapter trains them in place, so turning it off does not restore them."""
    return [
        (p, p.detach().clone()) for name, p in base.named_parameters() if name.rpartition(".")[2] == "bias"
    ]


@contextmanager
def adapter_off(model: PeftModel, biases: Biases) -> Iterator[None]:
    trained = [parameter.data for parameter, _ in biases]
    for parameter, original in biases:
        parameter.data = original.to(parameter.dtype)
    try:
        with warnings.catch_warnings(action="ignore"), model.disable_adapter():
            yield
    finally:
        for (parameter, _), data in zip(biases, trained, strict=True):
            parameter.data = data
