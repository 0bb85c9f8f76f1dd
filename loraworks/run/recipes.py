"""Which recipe a spec asks for: text or Stable Diffusion."""

from typing import Any

import torch

from loraworks.data.sources import Uploads
from loraworks.engine.task import Recipe
from loraworks.memory.estimate import Outline
from loraworks.models.imports import import_bitsandbytes
from loraworks.models.kinds import draws, need_packages
from loraworks.spec import Spec
from loraworks.tasks.text.outline import text_outline
from loraworks.tasks.text.recipe import TextRecipe


def recipe_of(uploads: Uploads, spec: Spec) -> Recipe:
    return _diffusion(spec, uploads, to_train=True) if draws(spec.base_model) else TextRecipe(spec, uploads)


def outline_of(spec: Spec, uploads: Uploads, dtype: torch.dtype) -> Outline:
    if draws(spec.base_model):
        return _diffusion(spec, uploads, to_train=False).outline(dtype)
    return text_outline(spec, uploads, dtype)


def _diffusion(spec: Spec, uploads: Uploads, *, to_train: bool) -> Any:
    need_packages("diffusers", "PIL")
    import_bitsandbytes()  # before diffusers does
    from loraworks.tasks.diffusion.recipe import DiffusionRecipe

    return DiffusionRecipe(spec, uploads, to_train=to_train)
