"""Exporting a language model's result: a PEFT folder and a single file, or a whole model.

Before the result is published, it is loaded back by plain PEFT or transformers and compared with what was
trained. The base is of the class that its checkpoint names, so a server finds each module by its name.
"""

import json
import warnings
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedModel

from loraworks.data.prepare import PreparedData
from loraworks.export.card import model_card
from loraworks.export.errors import not_published
from loraworks.export.processor import copy_processor_files, set_picture_size
from loraworks.formats import outputs
from loraworks.formats.report import ExportedStep
from loraworks.inference.heads import save_heads
from loraworks.inference.text_model import TextModel
from loraworks.models.base import last_outputs, load_base, unwrapped
from loraworks.models.description import ExportDescription
from loraworks.models.saved_adapter import load_with_peft
from loraworks.spec import Spec

FORMAT = 1
_CHECKED_TOKENS = 32


def export_model(
    text_model: TextModel,
    spec: Spec,
    data: PreparedData,
    description: ExportDescription,
    exported: ExportedStep,
    output: Path,
) -> dict[str, Any]:
    """Write the result, and return what its check found. The model cannot be used afterwards."""
    model, tokenizer, full = text_model.model, data.vocabulary.tokenizer, spec.method == "full"
    first = data.example(data.train[0]).ids
    ids = torch.from_numpy(first[first >= 0][-_CHECKED_TOKENS:])[None].to(model.device)
    if data.template:
        tokenizer.chat_template = data.template.source(data.fallbacks_used)
    with outputs.published(output / (outputs.MODEL if full else outputs.ADAPTER)) as folder:
        if full:  # transformers would write nothing on ranks other than 0, but each rank checks its own copy
            model.should_save_on_this_rank = lambda is_main_process: True
        with warnings.catch_warnings(action="ignore"):
            model.save_pretrained(folder, **({} if full else {"save_embedding_layers": False}))
        tokenizer.save_pretrained(folder)
        if data.vocabulary.architecture == "decoder":
            GenerationConfig(eos_token_id=text_model.stop_ids or None).save_pretrained(folder)
        save_heads(text_model.heads, folder)
        description.write(folder)
        (folder / "README.md").write_text(model_card(spec, data, exported, folder), encoding="utf-8")
        if (has_size := data.has_pictures or spec.max_image_pixels) or full:
            copy_processor_files(spec.base_reference, folder)
        if has_size:
            set_picture_size(folder, data.processor.size)
        if full:
            return _check(text_model, ids, folder, {})
        with outputs.published(output / outputs.SINGLE_FILE) as single:
            save_file(tensors := load_file(folder / outputs.ADAPTER_WEIGHTS), single, _metadata(spec, folder))
            trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
            checks = {
                "two files differ": _same(load_file(single), tensors),
                "file lacks trained tensors": sum(tensor.numel() for tensor in tensors.values()) >= trained,
            }
            return _check(text_model, ids, folder, checks) | {"tensors": len(tensors)}


def _metadata(spec: Spec, folder: Path) -> dict[str, str]:
    config = json.loads((folder / "adapter_config.json").read_bytes())
    named = config["target_modules"] or []
    return {
        "format": "pt",
        "format_version": str(FORMAT),
        "base_model": spec.base_model,
        **({"base_model_revision": spec.base_model_revision} if spec.base_model_revision else {}),
        "rank": str(spec.rank),
        "alpha": f"{spec.alpha:g}",
        "target_modules": json.dumps(named if isinstance(named, str) else sorted(named)),
        "adapter_config": json.dumps(config),
    }


def _same(one: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(one[name].equal(other[name].cpu()) for name in one)


def _loaded_back(text_model: TextModel, folder: Path, trained: Container[str]) -> PeftModel | PreTrainedModel:
    """Load the export. An adapter goes onto the base that is already in memory, to avoid a second copy."""
    model = text_model.model
    if text_model.spec.method == "full":
        return load_base(str(folder), text_model.vocabulary.config, model.device, torch.float32)
    for parameter, original in text_model.biases:
        parameter.data = original.to(parameter.dtype)
    with warnings.catch_warnings(action="ignore"):
        loaded = load_with_peft(model.unload(), folder)
        # PEFT rounds fully trained modules to the base's dtype, which would blur the comparison.
        if rounded := [
            p for name, p in loaded.named_parameters() if name in trained and p.dtype != torch.float32
        ]:
            for parameter in rounded:
                parameter.data = parameter.data.float()
            set_peft_model_state_dict(loaded, load_file(folder / outputs.ADAPTER_WEIGHTS))
    return loaded


@torch.no_grad()
def _check(text_model: TextModel, ids: torch.Tensor, folder: Path, checks: dict[str, bool]) -> dict[str, Any]:
    with text_model.plain.autocast():
        expected = last_outputs(text_model.model, ids)
    trained = {name: p.detach() for name, p in text_model.model.named_parameters() if p.requires_grad}
    reloaded = dict((loaded := _loaded_back(text_model, folder, trained)).named_parameters())
    with text_model.plain.autocast():
        difference = float((last_outputs(loaded, ids) - expected).abs().max())
    heads = {name: tensor for head in text_model.heads for name, tensor in head.tensors().items()}
    checks = {
        "logits are not finite": bool(expected.isfinite().all()),
        "logits differ from the trained model's": difference <= 1e-2 * float(expected.abs().max()),
        "tensors differ from the trained ones": all(
            name in reloaded and torch.allclose(reloaded[name].float(), p, rtol=1e-2, atol=1e-6)
            for name, p in trained.items()
        ),
        "heads differ from the trained ones": not heads or _same(load_file(folder / outputs.HEADS), heads),
    } | checks
    if failed := [fault for fault, holds in checks.items() if not holds]:
        raise not_published(failed[0])
    model_class = type(unwrapped(loaded)).__name__
    return {
        "passed": True,
        "model_class": model_class,
        "tensors": len(trained),
        "max_logit_difference": difference,
    }
