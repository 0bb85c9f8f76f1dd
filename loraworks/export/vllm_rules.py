"""What vLLM cannot load, told from an adapter's own files. Imports no torch, as the API asks too.

vLLM refuses some of what PEFT can store, and ignores some more with no error. The rules follow
`peft_helper.py` and `lora_model.py` in vLLM's `lora` package.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from loraworks.formats import outputs
from loraworks.hub.families import FAMILIES

MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that `--max-lora-rank` accepts, from 8
CHAT_TEMPLATE = "chat_template.jinja"
_TOWERS = {tower for family in FAMILIES.values() if family.vision for tower in family.vision.towers}


class AdapterConfig(BaseModel):
    """The fields of PEFT's `adapter_config.json` that matter to vLLM."""

    r: int
    use_dora: bool = False
    modules_to_save: list[str] | None = None
    bias: str = "none"
    lora_bias: bool = False
    target_parameters: list[str] | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / "adapter_config.json").read_bytes())


def _tensor_names(file: Path) -> list[str]:
    with file.open("rb") as opened:  # a safetensors file starts with the length of its JSON header
        return list(json.loads(opened.read(int.from_bytes(opened.read(8), "little"))))


def _reads_pictures(tensor: str) -> bool:
    return not _TOWERS.isdisjoint(tensor.split("."))


def unsupported_content(folder: Path) -> Iterator[str]:
    """Yield a sentence for each part of the adapter that vLLM refuses, ignores or misreads."""
    config, tensors = AdapterConfig.read(folder), _tensor_names(folder / outputs.ADAPTER_WEIGHTS)
    if any("trainable_tokens" in name for name in tensors):
        yield "It has trained rows of the embedding (new tokens, or the end of a turn), which vLLM refuses."
    if config.use_dora:
        yield "It uses DoRA, which vLLM refuses."
    if config.modules_to_save:
        yield "It has whole modules (modules_to_save), which vLLM refuses."
    if config.bias != "none" or config.lora_bias:
        yield "It has trained biases, which vLLM refuses."
    if any(".lora_embedding_" in name or ".lm_head.lora_" in name for name in tensors):
        yield "It adapts the embedding or the output head, which vLLM supports for only some models."
    if any(map(_reads_pictures, tensors)):
        yield "It adapts the vision tower or the projector (train_vision), which vLLM ignores."
    if not all(map(_reads_pictures, config.target_parameters or ())):
        yield (
            "It adapts fused experts, where a gate and up projection share one adapter of twice the rank. "
            "vLLM reads that layout for only a few models, and ignores it for the others."
        )
    elif config.rank_pattern or config.alpha_pattern:
        yield (
            "Its rank or alpha differs between modules. Many versions of vLLM scale all modules alike, "
            "with no warning."
        )
    if config.r > MAX_LORA_RANKS[-1]:
        yield f"Its rank is above {MAX_LORA_RANKS[-1]}, the highest that vLLM accepts."
