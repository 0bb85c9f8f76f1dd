"""Putting a PEFT LoRA adapter on a base model."""

import logging
import sys
import warnings
from contextlib import suppress
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from loraworks.errors import SpecError, did_you_mean, first_line
from loraworks.models.vocabulary import Vocabulary
from loraworks.spec import Spec

ADAPTER_NAME = "default"


def check_targets(spec: Spec, model: torch.nn.Module) -> None:
    """PEFT complains only if no name at all matches, so one misspelt name would pass unseen."""
    kinds = torch.nn.Linear, Conv1D, torch.nn.Embedding
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    known = sorted({name.rpartition(".")[2] for name in names})
    for target in () if spec.target_modules == "all-linear" else spec.target_modules:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            raise SpecError(
                f'target_modules: "{target}" matches no linear layer of {spec.base_model}.'
                f"{did_you_mean(target, known)} It has {', '.join(known)}.",
                "target_modules",
            )


def import_bitsandbytes() -> None:
    """PEFT would import it, and on some CPUs it then asks the hub for code to run, through `kernels`."""
    if "bitsandbytes" not in sys.modules:
        modules: dict[str, Any] = sys.modules
        had, modules["kernels"] = modules.get("kernels"), None
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        try:
            with suppress(ImportError):
                import bitsandbytes  # noqa: F401
        finally:
            del modules["kernels"]
            modules.update({"kernels": had} if had else {})


def attach_adapter(spec: Spec, base: Any, token_rows: list[int]) -> Any:
    """`token_rows` are tokens whose embeddings are trained beside the adapter."""
    import_bitsandbytes()
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.rank,
        lora_alpha=int(spec.alpha) if float(spec.alpha).is_integer() else spec.alpha,
        lora_dropout=spec.dropout,
        target_modules=spec.target_modules,
        trainable_token_indices=_token_indices(base, token_rows),
    )
    torch.manual_seed(spec.seed)
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # that GPT-2's layers are transposed, which PEFT handles
            model = get_peft_model(base, config)
    except ValueError as error:
        raise SpecError(
            f"No adapter can go on these modules: {first_line(error)}. Set target_modules.", "target_modules"
        ) from None
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model.eval()  # for good: the base's dropout stays off, and the adapter's is our own


def _token_indices(base: Any, rows: list[int]) -> Any:
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    if not rows or ends[0].weight is ends[1].weight:
        return rows or None
    return {name: rows for name, module in base.named_modules() if any(module is end for end in ends)}


@torch.no_grad()
def never_learnt(base: Any, vocabulary: Vocabulary, token: int) -> bool:
    """Whether the base cannot write this token, however its layers are adapted.

    Tokens that pre-training never saw end with output rows that are zero, or all alike, so the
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


def unadapted_experts(model: torch.nn.Module) -> bool:
    """Whether the model has fused expert weights that the adapter does not reach."""
    return any(p.ndim == 3 and "expert" in n and "base_layer" not in n for n, p in model.named_parameters())
