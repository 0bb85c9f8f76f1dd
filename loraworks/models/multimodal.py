"""Finding the language model inside a multimodal model, such as Gemma 3 or Qwen3.5.

Such a model is loaded whole, as the class that its checkpoint names, because that is the class whose
module names servers look for in an adapter. Text reaches only its language model. The other parts (vision
and audio towers, and their projectors) are called towers here. Without `train_vision` they are frozen.
"""

import re
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

PEFT_PREFIX = "base_model.model."
# What a text-only class, such as `Qwen3_5ForCausalLM`, calls its stack of layers and its output head.
_TEXT_ONLY_STACK, _TEXT_ONLY_HEAD = "model", "lm_head"


def is_multimodal(config: PreTrainedConfig) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def text_stack(model: PreTrainedModel) -> PreTrainedModel:
    """Return the module that turns token ids into the last hidden states: no output head, and no towers."""
    if model.config.is_encoder_decoder:
        return model
    embeddings = model.get_input_embeddings()
    *_, innermost = (
        m for m in model.modules() if isinstance(m, PreTrainedModel) and embeddings in m.modules()
    )
    return model.base_model if innermost is model else innermost


@dataclass(frozen=True)
class ModelParts:
    """The names of a model's towers, and the two ways to name a module of its language model.

    For some families, `AutoModelForCausalLM` builds a text-only class with shorter names: `model.layers.0`
    where the published class has `model.language_model.layers.0`. Earlier versions of loraworks trained that
    class, as other trainers do, so settings, adapters and checkpoints may use its names.
    """

    towers: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()  # modules, each by its text-only name and its published name

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """`model` is the transformers model, with or without an adapter's layers in it."""
        if not is_multimodal(model.config):
            return cls()
        names = {module: name for name, module in model.named_modules()}
        stack, head = text_stack(model), names.get(model.get_output_embeddings(), _TEXT_ONLY_HEAD)
        towers = tuple(_modules_beside(model, "", (names[stack], head)))
        if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type) in (None, type(model).__name__):
            return cls(towers)
        children = [(f"{_TEXT_ONLY_STACK}.{own}", names[child]) for own, child in stack.named_children()]
        return cls(towers, (*children, (_TEXT_ONLY_HEAD, head)))

    def in_tower(self, name: str) -> bool:
        """Say whether a module or a tensor, named with or without PEFT's prefix, is part of a tower."""
        return any(is_within(name.removeprefix(PEFT_PREFIX), tower) for tower in self.towers)

    def tower_expression(self, without: tuple[str, ...] = ()) -> str | None:
        """Return a regular expression that matches each module of the towers, except those in `without`."""

        def within(modules: tuple[str, ...]) -> str:
            return rf"({'|'.join(map(re.escape, modules))})(\..*)?"

        if set(self.towers) <= set(without):  # PEFT warns of an expression that matches nothing
            return None
        return (f"(?!{within(without)}$)" if without else "") + within(self.towers)

    def published_name(self, name: str) -> str:
        """Translate a text-only name. Any other name is returned as it is."""
        return _with_new_start(name, self.renamed)

    def text_only_name(self, name: str) -> str:
        return _with_new_start(name, tuple((published, short) for short, published in self.renamed))

    def published_expression(self, expression: str) -> str:
        """Translate a regular expression that starts with a text-only name."""
        for short, published in self.renamed:
            for spelling in (re.escape(short), short):
                if expression.removeprefix("^").startswith(spelling):
                    return expression.replace(spelling, re.escape(published), 1)
        return expression

    def upgraded_checkpoint(
        self, tensors: dict[str, torch.Tensor], trains_towers: bool = False
    ) -> dict[str, torch.Tensor]:
        """Give a checkpoint's tensors the names that a run trains today.

        Earlier versions also stored tensors for the towers. Those never had a gradient, and are left out.
        """
        kept = (name for name in tensors if trains_towers or not self.in_tower(name))
        return {self.published_name(name): tensors[name] for name in kept}


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _modules_beside(parent: torch.nn.Module, prefix: str, kept: tuple[str, ...]) -> list[str]:
    """Return the names of the largest modules that have weights, and are not and do not hold a `kept` one."""
    found = []
    for own_name, child in parent.named_children():
        if (name := prefix + own_name) in kept:
            continue
        if any(is_within(each, name) for each in kept):
            found += _modules_beside(child, f"{name}.", kept)
        elif next(child.parameters(), None) is not None:
            found.append(name)
    return found


def _with_new_start(name: str, pairs: tuple[tuple[str, str], ...]) -> str:
    bare = name.removeprefix(PEFT_PREFIX)
    for old, new in pairs:
        if is_within(bare, old):
            return name.removesuffix(bare) + new + bare.removeprefix(old)
    return name
