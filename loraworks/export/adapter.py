"""The adapter as a PEFT folder and as one file, each loaded back before it is published."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from loraworks import outputs
from loraworks.data.prepare import Prepared
from loraworks.errors import TrainingError
from loraworks.export.card import model_card
from loraworks.spec import Spec

FORMAT = 1
_WEIGHTS = "adapter_model.safetensors"
_CHECKED_TOKENS = 32


def stop_ids(data: Prepared) -> list[int]:
    terminator = data.template.terminator_id if data.template else None
    return sorted({*data.vocabulary.stop_ids, *([] if terminator is None else [terminator])})


def export_adapter(
    model: Any, spec: Spec, data: Prepared, summary: dict[str, Any], output: Path
) -> dict[str, Any]:
    """Returns the check's result. It takes the adapter off `model`, which is of no use afterwards."""
    tokenizer = data.vocabulary.tokenizer
    if data.template:
        tokenizer.chat_template = data.template.text(data.forms_used)
    with (
        outputs.published(output / outputs.SINGLE_FILE) as single,
        outputs.published(output / outputs.ADAPTER) as folder,
    ):
        model.save_pretrained(folder, save_embedding_layers=False)
        tokenizer.save_pretrained(folder)
        GenerationConfig(eos_token_id=stop_ids(data) or None).save_pretrained(folder)
        (folder / "README.md").write_text(model_card(spec, data, summary), encoding="utf-8")
        save_file(load_file(folder / _WEIGHTS), single, _metadata(spec, folder))
        return _check(
            model, torch.from_numpy(data.example(data.train[0]).ids[-_CHECKED_TOKENS:]), folder, single
        )


def _metadata(spec: Spec, folder: Path) -> dict[str, str]:
    config = json.loads((folder / "adapter_config.json").read_bytes())
    return {
        "format": "pt",
        "format_version": str(FORMAT),
        "base_model": spec.base_model,
        "rank": str(spec.rank),
        "alpha": f"{spec.alpha:g}",
        "target_modules": json.dumps(sorted(config["target_modules"])),
        "adapter_config": json.dumps(config),
    }


@torch.no_grad()
def _check(model: Any, ids: torch.Tensor, folder: Path, single: Path) -> dict[str, Any]:
    """Stock PEFT loads the folder onto the same base, so no second copy of that is needed."""
    ids = ids[None].to(model.device)
    expected = model(input_ids=ids, use_cache=False).logits.float()
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    with warnings.catch_warnings(action="ignore"):
        loaded = PeftModel.from_pretrained(model.unload(), str(folder)).eval()
    reloaded, in_folder, in_file = (
        dict(loaded.named_parameters()),
        load_file(folder / _WEIGHTS),
        load_file(single),
    )

    difference = float((loaded(input_ids=ids, use_cache=False).logits.float() - expected).abs().max())
    checks = {
        "logits are not finite": bool(expected.isfinite().all()),
        "logits differ from the trained model's": difference <= 1e-2 * float(expected.abs().max()),
        "tensors differ from the trained ones": all(
            name in reloaded and torch.allclose(reloaded[name].float(), p, rtol=1e-2, atol=1e-6)
            for name, p in trained.items()
        ),
        "two files differ": in_file.keys() == in_folder.keys()
        and all(in_file[k].equal(in_folder[k]) for k in in_file),
    }
    if failed := [fault for fault, holds in checks.items() if not holds]:
        raise TrainingError(
            f"The adapter was not published: loaded back with PEFT, its {failed[0]}. "
            "The checkpoints are kept. "
            "If training diverged, lower learning_rate."
        )
    return {"passed": True, "tensors": len(in_file), "max_logit_difference": difference}
