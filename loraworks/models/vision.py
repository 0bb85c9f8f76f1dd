"""Turning a picture into embeddings, with a model's vision tower and its projectors."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from loraworks.data.tokens.pictures import Picture
from loraworks.errors import ModelError
from loraworks.hub.families import family_of
from loraworks.models.multimodal import ModelParts

Tensors = dict[str, Tensor]
Embeddings = list[Tensor]  # from each projector, [the picture's tokens, width]

_ATTRIBUTE = "_stored_vision"


class TowerOutput(NamedTuple):
    projector_inputs: Tensors  # named `<projector>.<argument>`, each by its number
    embeddings: Embeddings


def projector_names(base: PreTrainedModel) -> list[str]:
    vision = family_of(base.config).vision
    return [n for n, _ in base.named_modules() if vision and re.fullmatch(rf"model\.{vision.projectors}", n)]


def trained_towers(base: PreTrainedModel, train_vision: str | bool) -> tuple[str, ...]:
    """Return the names of the modules that this value of the setting selects."""
    if not train_vision:
        return ()
    return tuple(projector_names(base)) if train_vision == "projector" else ModelParts.of(base).towers


def run_tower(base: PreTrainedModel, picture: Picture, inputs: dict[str, Any]) -> TowerOutput:
    """Run one picture through `get_image_features`, and record what goes in and out of each projector.

    A picture always goes alone, so its embeddings do not depend on how a step is split.
    """
    arguments, embeddings, names = Tensors(), dict[int, Tensor](), projector_names(base)

    def record(number: int, module: torch.nn.Module, given: tuple[Any, ...], output: Tensor) -> None:
        arguments.update({f"{number}.{place}": torch.as_tensor(each) for place, each in enumerate(given)})
        embeddings[number] = output.flatten(0, -2)

    pixels = inputs["pixel_values"].to(base.device, base.dtype)
    others = {
        name: torch.as_tensor(each, device=base.device)
        for name, each in inputs.items()
        if name != "pixel_values"
    }
    with ExitStack() as hooks:
        for number, name in enumerate(names):
            hooks.enter_context(base.get_submodule(name).register_forward_hook(partial(record, number)))
        base.base_model.get_image_features(pixel_values=pixels, **others)
    if len(embeddings[0]) != picture.layout.tokens:
        raise ModelError(
            f"The model's processor gives {picture.file.name} {picture.layout.tokens:,} tokens, but its "
            f"vision tower gives it {len(embeddings[0]):,}. Restore the processor_config.json and "
            "preprocessor_config.json that were published with the model.",
            "base_model",
        )
    return TowerOutput(arguments, [embeddings[number] for number in range(len(names))])


def to_store(output: TowerOutput, projected: bool) -> Tensors:
    """Return the last values that no trained weight has a part in."""
    return (
        {str(n): each for n, each in enumerate(output.embeddings)} if projected else output.projector_inputs
    )


def use_stored(base: PreTrainedModel, read: Callable[[Picture], Tensors], projected: bool) -> None:
    """Make `embeddings_of` go on from what `to_store` gave for each picture, and not run the tower."""
    projectors = projector_names(base)

    def embeddings(model: PreTrainedModel, picture: Picture) -> Embeddings:
        stored = {name: tensor.to(model.device) for name, tensor in sorted(read(picture).items())}
        if projected:
            return [stored[str(number)] for number in range(len(projectors))]
        found = []
        for number, name in enumerate(projectors):
            arguments = [tensor for key, tensor in stored.items() if key.startswith(f"{number}.")]
            found.append(model.get_submodule(name)(*arguments).flatten(0, -2))
        return found

    vars(base)[_ATTRIBUTE] = embeddings


def free_tower(base: PreTrainedModel, keep_projectors: bool) -> None:
    """Free the towers' weights. The modules stay, because an adapter's config is read against their names.

    So do the biases, all of which PEFT saves with an adapter that trains any.
    """
    parts, kept = ModelParts.of(base), tuple(f"{name}." for name in projector_names(base) if keep_projectors)
    for name, parameter in base.named_parameters():
        if parts.in_tower(name) and not name.startswith(kept) and "bias" not in name:
            parameter.data = parameter.data.new_empty(0)


def embeddings_of(base: PreTrainedModel, picture: Picture) -> Embeddings:
    if base.device.type == "meta":  # a trace of the language model's memory needs only the shape
        width = base.config.get_text_config().hidden_size
        return [torch.empty(picture.layout.tokens, width, dtype=base.dtype, device="meta")]
    if stored := vars(base).get(_ATTRIBUTE):
        return stored(base, picture)
    return run_tower(base, picture, picture.process(picture.file)).embeddings
