"""LlamaFactory's config, and the `dataset_info.json` that describes its datasets."""

import json
import posixpath
from typing import Any

from loraworks.errors import SpecError, did_you_mean, first_line
from loraworks.importing import chat_templates, pictures
from loraworks.importing import training_arguments as shared
from loraworks.importing.datasets import (
    DatasetEntry,
    add_role,
    check_message_key,
    readable_keys,
    set_datasets,
)
from loraworks.importing.schemas import ForeignConfig
from loraworks.importing.translation import Section, Translation

DATASET_INFO = "dataset_info.json"
DEFAULT_DATASET_DIR = "data"

_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
}


def translate(job: Translation, request: ForeignConfig) -> None:
    source = job.source
    stage = _set_objective(job)
    method = source.get("finetuning_type", str, "lora")
    if method not in ("lora", "full"):
        raise source.error("finetuning_type", "should be lora or full. Other kinds cannot be imported.")
    job.set("method", method, "finetuning_type")
    if len(adapters := source.get_list("adapter_name_or_path")) > 1 or (
        adapters and source.get("create_new_adapter", bool)
    ):
        raise source.error(
            "adapter_name_or_path",
            "is merged into the model there. Merge it first, and name the result in model_name_or_path.",
        )
    source.note_if_set("not_needed", "create_new_adapter", "It changes nothing in this config.")
    shared.copy_renamed(job)
    shared.set_simpo_defaults(job, "pref_beta", next_token_weight=0)
    shared.set_adapter_defaults(job, rank=8, alpha=None, dropout=0)
    all_modules = [] if adapters else ["all"]
    shared.set_target_modules(job, source.get_list("lora_target") or all_modules, "lora_target")
    shared.set_quantization(job, source.get("quantization_bit", int), "quantization_bit")
    if tokens := source.get_list("add_tokens") + source.get_list("add_special_tokens"):
        job.set("new_tokens", tokens, "add_tokens add_special_tokens")

    job.set_default("max_seq_length", 2048, "cutoff_len")
    _set_data(job, request, stage)
    shared.set_held_out(job, "val_size")

    shared.set_batch(
        job, "per_device_train_batch_size", 8, "packing neat_packing", packs_by_default=stage == "pt"
    )
    job.set_default("num_epochs", 3, "num_train_epochs")
    job.set_default("learning_rate", 5e-5, "learning_rate")
    shared.set_schedule(job, "lr_scheduler_type", "linear")
    shared.set_optimizer(job, "optim")
    shared.set_precision(job)
    shared.set_checkpoints(job, "early_stopping_steps")
    shared.set_trackers(job)


def _set_objective(job: Translation) -> str:
    source = job.source
    stage: str = source.get("stage", str, "sft")
    if stage not in ("sft", "dpo", "kto", "pt"):
        shared.refuse_objective(job, "stage", stage)
    objective = "kto" if stage == "kto" else "sft"
    if stage == "dpo":
        if (loss := source.get("pref_loss", str, "sigmoid")) not in _PAIR_LOSSES:
            shared.refuse_objective(job, "pref_loss", loss)
        objective = _PAIR_LOSSES[loss]
    shared.set_objective(job, objective, "stage pref_loss")
    if objective == "orpo":
        job.set("orpo_prompt_loss", False, "pref_loss")
        message = "The next-token loss is a mean over a step's tokens, and not a mean of each answer's mean."
        source.note("different", "pref_loss", message)
    return stage


def _set_data(job: Translation, request: ForeignConfig, stage: str) -> None:
    source = job.source
    folder = request.dataset_dir or source.get("dataset_dir", str, DEFAULT_DATASET_DIR)
    training, held_out = (
        [_entry(job, name, _description(job, request, key, name), folder) for name in source.get_list(key)]
        for key in ("dataset", "eval_dataset")
    )
    source.note_if_set("translated", "dataset eval_dataset dataset_dir", f"Looked up in {DATASET_INFO}.")
    for entry in training + held_out:
        _set_columns(job, entry, stage)
    pictures.set_for_llamafactory(job, any("images" in entry.columns for entry in training))
    _set_weights(job, training)
    set_datasets(job, training, held_out)
    if source.get("disable_shuffling", bool):
        job.set("shuffle", False, "disable_shuffling")

    if stage == "pt":
        job.set("block_size", job.spec["max_seq_length"], "cutoff_len")
        source.note_if_set("not_needed", "template", "Plain text has no chat template.")
        return
    if template := source.get("template", str):
        chat_templates.set_named_template(job, template, source, "template")
    message = "If the model's template has this variable, set it in chat_template_kwargs."
    source.note_if_set("different", "enable_thinking reasoning_effort", message)
    turns = "last_assistant" if source.get("mask_history", bool) else "assistant"
    turns = "all" if source.get("train_on_prompt", bool) else turns
    shared.set_train_on(job, turns, "train_on_prompt mask_history")


def _description(job: Translation, request: ForeignConfig, key: str, name: str) -> dict[str, Any]:
    """Return what `dataset_info.json` says about one dataset."""
    if job.source.get("dataset_dir", str) == "ONLINE":
        return {"hf_hub_url": name}
    if request.dataset_info is None:
        raise job.source.error(
            key,
            f'names "{name[:80]}", which {DATASET_INFO} describes, but that file was not found. Give it with '
            "--dataset-info, or as dataset_info in a request.",
        )
    try:
        known = json.loads(request.dataset_info)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{DATASET_INFO} is not valid JSON: {first_line(error)}.", "dataset_info") from None
    known = known if isinstance(known, dict) else {}
    if not isinstance(description := known.get(name), dict):
        hint = did_you_mean(name[:80], known)
        raise job.source.error(key, f'names "{name[:80]}", which {DATASET_INFO} does not describe.{hint}')
    return description


def _entry(job: Translation, name: str, description: dict[str, Any], folder: str) -> DatasetEntry:
    entry = DatasetEntry(section := job.source.adopt(f"dataset_info.{name[:80]}", description))
    if hub_name := section.get("hf_hub_url", str):
        entry.set_location("name", hub_name, "hf_hub_url")
        section.note_if_set("not_needed", "ms_hub_url om_hub_url file_name", "hf_hub_url is used.")
    elif file_name := section.get("file_name", str):
        entry.set_location("path", posixpath.join(folder, file_name), "file_name")
    else:
        raise section.error("file_name", "is missing. Only files and the Hugging Face hub can be read.")
    entry.copy_hub_options({"config": "subset", "split": "split"})
    return entry


def _set_columns(job: Translation, entry: DatasetEntry, stage: str) -> None:
    section = entry.section
    if section.get("ranking", bool, False) != job.has_pairs:
        raise section.error("ranking", "must be true for the dpo stage, and only for that stage.")
    section.note_if_set("not_needed", "ranking formatting", "The columns decide the shape.")
    named = section.child("columns")
    if media := [name for name in ("videos", "audios") if name in named]:
        raise named.error(media[0], "cannot be imported, since only text and pictures are read.")

    if stage == "pt":
        entry.columns["text"] = "instruction"
        entry.copy_columns({"prompt": "text"}, named)
        return
    if section.get("formatting", str, "alpaca") != "alpaca":
        entry.copy_columns({"messages": "prompt" if job.has_pairs else "messages"}, named)
        _set_tags(job, section.child("tags"))
    else:
        parts = {"prompt": "prompt", "query": "input", "response": "completion", "history": "history"}
        entry.copy_columns(parts, named)
        if "input" in entry.columns and "prompt" not in entry.columns:
            entry.columns["prompt"] = entry.columns.pop("input")
        elif "input" in entry.columns or "columns" not in section:
            section.note(
                "different", "formatting", "An input follows its prompt after two line breaks, not one."
            )
    entry.copy_columns({name: name for name in ("system", "tools", "chosen", "rejected", "images")}, named)
    if stage == "kto":
        entry.copy_columns({"kto_tag": "label"}, named)
    else:
        named.note_if_set("not_needed", "kto_tag", "Only the kto stage reads it.")


def _set_tags(job: Translation, tags: Section) -> None:
    for key, usual in readable_keys(job).items():
        check_message_key(tags, f"{key}_tag", usual)
    check_message_key(tags, "function_tag", ("function_call", "tool_call"))
    for name, role in _ROLE_TAGS.items():
        if (theirs := tags.get(name, str)) == role:
            tags.note("not_needed", name, "It is the role's usual name.")
        elif theirs:
            add_role(job, theirs, role, tags, name)


def _set_weights(job: Translation, training: list[DatasetEntry]) -> None:
    source = job.source
    if not (shares := source.get_list("interleave_probs")):
        return
    if len(shares) != len(training):
        raise source.error("interleave_probs", "should have one number for each dataset.")
    for entry, share in zip(training, shares, strict=True):
        try:
            entry.location["weight"] = float(share)
        except ValueError:
            raise source.error("interleave_probs", "should be numbers separated by commas.") from None
    message = "The datasets are mixed in these shares, and an epoch has as many examples as they have in all."
    source.note_if_set("different", "interleave_probs mix_strategy", message)
