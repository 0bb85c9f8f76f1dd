"""The commands that serve a run's result with vLLM, for its model card."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig

from loraworks.export.vllm_rules import CHAT_TEMPLATE, MAX_LORA_RANKS, AdapterConfig, unsupported_content
from loraworks.formats import outputs
from loraworks.hub.families import family_of
from loraworks.hub.references import trusted
from loraworks.spec import Spec

_MERGED = "merged"


@dataclass(frozen=True)
class Serving:
    commands: list[str]  # to be run in the folder that holds `adapter/` or `model/`
    reasons_to_merge: list[str]


def serving_with_vllm(
    spec: Spec, model_config: PreTrainedConfig, folder: Path, reads_pictures: bool = False
) -> Serving:
    """Return how to serve the decoder whose adapter, or whole model, is in `folder`."""
    trust = ["--trust-remote-code"] if trusted(spec.base_reference) else []
    if spec.method == "full":
        return Serving([shlex.join(["vllm", "serve", outputs.MODEL, *trust])], [])
    config, reasons = AdapterConfig.read(folder), list(unsupported_content(folder))
    if not family_of(model_config).vllm_loads_adapters:
        reasons.append(f"vLLM loads no adapters for {model_config.model_type} models.")
    if spec.quantization != "none":
        reasons.append(f"It was trained on the base in {spec.quantization}, and a merge keeps those weights.")
    if reads_pictures or spec.max_image_pixels:
        reasons.append("vLLM would scale pictures as the base does, and a merge has the size of training.")
    if reasons:
        merge = f"loraworks merge {outputs.ADAPTER} --output {_MERGED}"
        return Serving([merge, shlex.join(["vllm", "serve", _MERGED, *trust])], reasons)

    command = ["vllm", "serve", spec.base_model, *trust]
    command += ["--revision", spec.base_model_revision] if spec.base_model_revision else []
    command += ["--enable-lora", "--max-lora-rank", str(min(r for r in MAX_LORA_RANKS if r >= config.r))]
    command += ["--lora-modules", f"tuned={outputs.ADAPTER}"]
    if (folder / CHAT_TEMPLATE).exists():
        command += ["--chat-template", f"{outputs.ADAPTER}/{CHAT_TEMPLATE}"]
    return Serving([shlex.join(command)], [])
