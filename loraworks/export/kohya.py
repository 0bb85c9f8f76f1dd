"""A Stable Diffusion adapter as the one file that kohya's scripts write, and ComfyUI and A1111 read."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import load_file, save_file

from loraworks.data.images.prepare import PreparedImages
from loraworks.export.errors import not_published
from loraworks.formats import outputs
from loraworks.models.adapter import ADAPTER_NAME
from loraworks.models.diffusion.adapter import adapted_layers, remove_adapters
from loraworks.models.diffusion.layout import PipelineConfig
from loraworks.spec import Spec

FORMAT = 1
_MAX_TAGS = 1000


def kohya_name(pipeline: PipelineConfig, module: str) -> str:
    """Return kohya's name for a module, whose own name starts with that of its component."""
    part, _, name = module.partition(".")
    if part == "unet":
        prefix, name = "lora_unet", _stability_name(pipeline, name) if pipeline.xl else name
    else:
        prefix = f"lora_te{pipeline.encoders.index(part) + 1}" if pipeline.xl else "lora_te"
        name = f"text_model.{name.removeprefix('text_model.')}"  # which transformers no longer always has
    return f"{prefix}_{name.replace('.', '_')}"


def _stability_name(pipeline: PipelineConfig, name: str) -> str:
    """Rename an SDXL block as Stability's code does, which numbers the down and up blocks consecutively."""
    if not (found := re.fullmatch(r"(down|up)_blocks\.(\d+)\.attentions\.(\d+)\.(.+)", name)):
        return name.replace("mid_block.attentions.0", "middle_block.1")
    index = int(found[2]) * (pipeline.configs["unet"].get("layers_per_block", 2) + 1) + int(found[3])
    block = f"input_blocks.{index + 1}" if found[1] == "down" else f"output_blocks.{index}"
    return f"{block}.1.{found[4]}"


def _matrices(model: torch.nn.Module) -> dict[str, list[torch.Tensor]]:
    return {
        name: [side[ADAPTER_NAME].weight.detach() for side in (layer.lora_A, layer.lora_B)]
        for name, layer in adapted_layers(model).items()
    }


def kohya_tensors(spec: Spec, pipeline: PipelineConfig, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{kohya_name(pipeline, module)}.{ending}": tensor.contiguous()
        for module, (down, up) in _matrices(model).items()
        for ending, tensor in (
            ("lora_down.weight", down),
            ("lora_up.weight", up),
            ("alpha", torch.tensor(float(spec.alpha))),
        )
    }


def _metadata(spec: Spec, pipeline: PipelineConfig, data: PreparedImages, step: int) -> dict[str, str]:
    """Return loraworks', kohya's and the model spec's metadata. It has no local path, as files are shared."""
    base = Path(spec.base_model).name if not pipeline.hub_id else pipeline.hub_id
    tags = Counter(tag.strip() for picture in data.train for tag in picture.caption.split(","))
    velocity, title = pipeline.prediction == "v_prediction", spec.name or spec.trigger_word or "lora_model"
    found = {
        "format": "pt",
        "format_version": FORMAT,
        "base_model": base,
        "rank": spec.rank,
        "alpha": f"{spec.alpha:g}",
        "target_modules": json.dumps(spec.target_modules),
        "ss_network_module": "networks.lora",
        "ss_network_dim": spec.rank,
        "ss_network_alpha": f"{spec.alpha:g}",
        "ss_base_model_version": "sdxl_base_v1-0" if pipeline.xl else "sd_v1",
        "ss_sd_model_name": base,
        "ss_v2": False,
        "ss_v_parameterization": velocity,
        "ss_resolution": (data.resolution, data.resolution),
        "ss_steps": step,
        "ss_learning_rate": spec.learning_rate,
        "ss_seed": spec.seed,
        "ss_num_train_images": sum(picture.repeats for picture in data.train),
        "ss_tag_frequency": json.dumps({"dataset": dict(tags.most_common(_MAX_TAGS))}),
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"stable-diffusion-{'xl-v1-base' if pipeline.xl else 'v1'}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{data.resolution}x{data.resolution}",
        "modelspec.prediction_type": "v" if velocity else "epsilon",
        "modelspec.trigger_phrase": spec.trigger_word or spec.instance_prompt,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def _load_back(pipeline: PipelineConfig, model: torch.nn.ModuleDict, path: Path) -> None:
    """Load the file with plain diffusers, onto the base that is already in memory."""
    remove_adapters(model)
    parts: dict[str, Any] = dict.fromkeys(("vae", "scheduler", "tokenizer", *pipeline.encoders)) | dict(model)
    if pipeline.xl:
        stock = diffusers.StableDiffusionXLPipeline(**parts, tokenizer_2=None, add_watermarker=False)
    else:
        unused = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        stock = diffusers.StableDiffusionPipeline(**parts, **unused)
    with warnings.catch_warnings(action="ignore"):
        stock.load_lora_weights(load_file(path), adapter_name=ADAPTER_NAME)


@torch.no_grad()
def export_adapter(
    spec: Spec,
    pipeline: PipelineConfig,
    data: PreparedImages,
    model: torch.nn.ModuleDict,
    step: int,
    predict: Callable[[], torch.Tensor],
    output: Path,
) -> dict[str, Any]:
    """Write the adapter, and return what its check found. `predict` runs `model` on a fixed input."""
    expected, trained, tensors = predict(), _matrices(model), kohya_tensors(spec, pipeline, model)
    with outputs.published(output / outputs.SINGLE_FILE) as path:
        save_file({name: t.cpu() for name, t in tensors.items()}, path, _metadata(spec, pipeline, data, step))
        _load_back(pipeline, model, path)
        loaded = _matrices(model)
        difference = float((predict() - expected).norm() / expected.norm())
        tolerance = 1e-3 if model["unet"].dtype == torch.float32 else 0.1
        checks = {
            "output is not finite": lambda: bool(expected.isfinite().all()),
            "modules are not the trained ones": lambda: loaded.keys() == trained.keys(),
            # diffusers rounds them to the base's dtype.
            "tensors differ from the trained ones": lambda: all(
                back.equal(own.to(back))
                for name in trained
                for back, own in zip(loaded[name], trained[name], strict=True)
            ),
            "scale is not alpha / rank": lambda: all(
                abs(layer.scaling[ADAPTER_NAME] * spec.rank / spec.alpha - 1) < 1e-5
                for layer in adapted_layers(model).values()
            ),
            "output differs from the trained model's": lambda: difference <= tolerance,
        }
        if fault := next((fault for fault, holds in checks.items() if not holds()), None):
            raise not_published(fault)
    return {"passed": True, "tensors": len(tensors), "relative_difference": difference}
