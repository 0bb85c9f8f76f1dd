"""Axolotl's config."""

import posixpath
import re
from typing import Any

from loraworks.importing import chat_templates, pictures
from loraworks.importing import training_arguments as shared
from loraworks.importing.datasets import (
    DatasetEntry,
    add_role,
    check_message_key,
    readable_keys,
    set_datasets,
)
from loraworks.importing.translation import Scalar, Section, Translation

_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_ROW_WITH_PICTURES = 8192  # tokens. Axolotl's default of 512 would drop most such rows here.
_TRACKERS = {"wandb": "wandb_project use_wandb", "mlflow": "use_mlflow", "tensorboard": "use_tensorboard"}
# The prompt's column in each of the built-in formats for `rl`.
_RL_PROMPTS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "ultra": "prompt"}
_RL_PROMPTS_DETECTED = ("argilla", "argilla_chat", "nectar", "default")


def translate(job: Translation) -> None:
    source = job.source
    _set_objective(job)
    adapter = source.get("adapter", str)
    if adapter not in (None, "lora", "qlora"):
        raise source.error("adapter", "should be lora, qlora, or blank for full fine-tuning.")
    job.set("method", "lora" if adapter else "full", "adapter")
    shared.copy_renamed(job)
    shared.set_simpo_defaults(job, "rl_beta", next_token_weight=1)
    shared.set_adapter_defaults(job, rank=8, alpha=8, dropout=0)
    _set_target_modules(job)
    bits = 4 if adapter == "qlora" else shared.flagged_bits(job)
    shared.set_quantization(job, bits, "load_in_4bit load_in_8bit adapter")

    if "processor_type" in source and "sequence_len" not in source:
        job.spec["max_seq_length"] = _ROW_WITH_PICTURES
    job.set_default("max_seq_length", 512, "sequence_len")
    pictures.set_for_axolotl(job)
    overlong = source.get("excess_length_strategy", str, "drop")
    job.set("overlong", _OVERLONG.get(overlong, overlong), "excess_length_strategy")
    _set_data(job)
    shared.set_held_out(job, "val_set_size")

    _set_batch(job)
    job.set_default("num_epochs", 1, "num_epochs")
    shared.set_schedule(job, "lr_scheduler", "cosine")
    if (
        not {"warmup_steps", "warmup_ratio"} & set(source.names())
        and source.get("lr_scheduler", str) != "constant"
    ):
        job.set("warmup_ratio", 0.03, "warmup_ratio", why=", which Axolotl limits to 100 steps")
    shared.set_optimizer(job, "optimizer")
    shared.set_precision(job)
    shared.set_checkpoints(job, "early_stopping_patience")
    trackers = [t for t, names in _TRACKERS.items() if any(source.get(n, bool | str) for n in names.split())]
    if trackers:
        job.set("report_to", trackers, " ".join(_TRACKERS.values()))
    _set_tokens(job)
    _set_template_kwargs(job)


def _set_objective(job: Translation) -> None:
    source = job.source
    for name, supported in {"rl": ("dpo", "kto", "orpo", "simpo"), "dpo_loss_type": ("sigmoid",)}.items():
        if any(value not in supported for value in source.get_list(name)):
            shared.refuse_objective(job, name, source.get_list(name)[0])
    for name in ("reward_model", "process_reward_model"):
        if source.get(name, bool):
            shared.refuse_objective(job, name, "true")
    if source.get("kd_trainer", bool):
        raise source.error(
            "kd_trainer",
            "takes the teacher's log-probabilities from the data or from a server, which cannot be imported. "
            "Import the config without it, and then set teacher_model.",
        )
    shared.set_objective(job, [*source.get_list("rl"), "sft"][0], "rl dpo_loss_type")
    if job.judges_answers and "beta" in (trl := source.child("trl")):
        job.set(f"{job.objective}_beta", trl.get("beta", float), "beta", trl)


def _set_target_modules(job: Translation) -> None:
    modules = pictures.projections_in(job, job.source.get_list("lora_target_modules"), "lora_target_modules")
    if job.source.get("lora_target_linear", bool):
        if extra := [name for name in modules if name in ("embed_tokens", "lm_head")]:
            message = f"all-linear leaves out {' and '.join(extra)}. List every module in target_modules."
            job.source.note("unsupported", "lora_target_modules", message)
        modules = ["all-linear"]
    shared.set_target_modules(job, modules, "lora_target_modules lora_target_linear")


def _set_batch(job: Translation) -> None:
    shared.set_batch(job, "micro_batch_size", 1, "sample_packing")
    source = job.source
    if "batch_size" not in source:
        return
    if "gradient_accumulation_steps" in source:
        raise source.error("batch_size", "and gradient_accumulation_steps cannot go together. Keep one.")
    # Axolotl's batch_size is a whole step on one device, from which it derives the accumulation.
    accumulation = source.get("batch_size", int) // source.get("micro_batch_size", int, 1)
    job.set("gradient_accumulation_steps", accumulation, "batch_size")


def _set_tokens(job: Translation) -> None:
    source = job.source
    if tokens := source.get("tokens", list[str]):
        job.set("new_tokens", tokens, "tokens")
    special = source.child("special_tokens")
    for name in special.names():
        if name != "pad_token":
            special.note("unsupported", name, "The tokenizer's special tokens are always the model's own.")


def _set_data(job: Translation) -> None:
    source = job.source
    if "pretraining_dataset" in source:
        raise source.error("pretraining_dataset", "cannot be imported. List it in datasets, as completion.")
    sections, tests = source.children("datasets"), source.children("test_datasets")
    # Axolotl's own prompt formats ignore the chat template, and a job here has only one.
    all_alpaca = bool(sections) and all(_type_of(section) == "alpaca" for section in sections + tests)
    if all_alpaca:
        source.note_if_set("not_needed", "chat_template chat_template_jinja", "The alpaca type ignores it.")
    else:
        _set_template(job, source)
    training, held_out = (
        [entry for section in group for entry in _entries(job, section, all_alpaca)]
        for group in (sections, tests)
    )
    set_datasets(job, training, held_out)
    _note_shared_system_prompt(job, sections + tests)
    _set_train_on(job, sections + tests)
    if "shuffle_merged_datasets" in source:
        source.note("not_needed", "shuffle_merged_datasets", "The examples are shuffled in each epoch.")


def _type_of(section: Section) -> str | dict[Any, Any] | None:
    kind: str | dict[Any, Any] | None = section.get("type", str | dict[Any, Any])
    return kind


def _note_shared_system_prompt(job: Translation, sections: list[Section]) -> None:
    """Axolotl has a system prompt for each dataset, and a job here has one for all of them."""
    if not (prompt := job.spec.get("system_prompt")):
        return
    for section in sections:
        kind = _type_of(section)
        if not isinstance(kind, dict) or kind.get("system_prompt") != prompt:
            message = (
                "A job has one system_prompt, so this dataset's rows get another dataset's. To avoid that, "
                "remove system_prompt, and give the rows that need one a system column."
            )
            section.note("different", "type", message)


def _set_template(job: Translation, section: Section) -> None:
    template = section.get("chat_template", str, "jinja")
    if template != "jinja":
        chat_templates.set_named_template(job, template, section, "chat_template")
        section.note_if_set("not_needed", "chat_template_jinja", "chat_template overrides it.")
    elif jinja := section.get("chat_template_jinja", str):
        chat_templates.set_template(job, jinja, section, "chat_template_jinja")
        section.note_if_set("not_needed", "chat_template", "It only points to chat_template_jinja.")


def _set_train_on(job: Translation, sections: list[Section]) -> None:
    trains_inputs = job.source.get("train_on_inputs", bool, False)
    shared.set_train_on(job, "all" if trains_inputs else "assistant", "train_on_inputs")
    for section in sections:
        roles = {job.spec.get("roles", {}).get(role, role) for role in section.get_list("roles_to_train")}
        if trains_inputs or roles <= {"assistant", "gpt"}:
            section.note_if_set("not_needed", "roles_to_train", "train_on already selects these turns.")
        else:
            message = "Only the assistant's turns are trained. To train every turn, set train_on to all."
            section.note("unsupported", "roles_to_train", message)


def _entries(job: Translation, section: Section, all_alpaca: bool) -> list[DatasetEntry]:
    """Return the datasets that one of Axolotl's entries names, which is one for each of its data files."""
    if not (path := section.get("path", str)):
        raise section.error("path", "is missing.")
    entry = DatasetEntry(section)
    _set_format(job, entry, all_alpaca)
    _set_message_keys(job, section)
    if files := section.get("data_files", list[str] | str):
        # The path is then the name of a loader in the datasets library, or the files' folder.
        folder = "" if path in ("json", "csv", "parquet", "text") else path
        paths = [posixpath.join(folder, file) for file in ([files] if isinstance(files, str) else files)]
        message = (
            f"The files are read from this machine: {', '.join(paths)[:200]}. Download any that are not."
        )
        section.note_if_set("translated", "path data_files", message)
        section.note_if_set("not_needed", "split", "A file has no splits.")
        return [DatasetEntry(section, {"path": each}, dict(entry.columns)) for each in paths]
    entry.locate(path, "path")
    entry.copy_hub_options({"config": "name", "split": "split", "revision": "revision"})
    return [entry]


def _set_format(job: Translation, entry: DatasetEntry, all_alpaca: bool) -> None:
    section, kind = entry.section, _type_of(entry.section)
    _set_template(job, section)
    if isinstance(kind, dict):
        _set_custom_format(job, entry, section.child("type"))
    elif job.judges_answers and kind:
        _set_rl_format(job, entry, kind)
    elif all_alpaca:
        chat_templates.set_template(job, chat_templates.ALPACA, section, "type")
        section.note("different", "type", "A row's input follows its instruction with no Input heading.")
    elif kind == "completion":
        entry.columns["text"] = "text"
        entry.copy_columns({"field": "text"})
        job.spec["block_size"] = job.spec["max_seq_length"]
        section.note("translated", "type", "Each text is cut into blocks of sequence_len tokens.")
    elif kind in ("chat_template", "sharegpt", "input_output"):
        entry.copy_columns({"field_messages": "messages", "field_tools": "tools"})
        section.note("not_needed", "type", "This shape is recognised from the data.")
    elif kind:
        message = "The shape is detected from the data, and is rendered with the job's chat template."
        section.note("different", "type", f"{message} See the result with `loraworks data`.")


def _set_rl_format(job: Translation, entry: DatasetEntry, kind: str) -> None:
    section = entry.section
    template, _, layout = kind.partition(".")
    if layout in _RL_PROMPTS:
        entry.columns |= {"prompt": _RL_PROMPTS[layout]} | {part: part for part in _answer_parts(job)}
    entry.copy_columns({"field_messages": "prompt", "field_chosen": "chosen", "field_rejected": "rejected"})
    if template == "chat_template":
        section.note("not_needed", "type", "This shape is recognised from the data.")
    elif layout in (*_RL_PROMPTS, *_RL_PROMPTS_DETECTED):
        chat_templates.set_named_template(job, template, section, "type")
    else:
        section.note(
            "unsupported", "type", "This format is not known, so the shape is detected from the data."
        )


def _answer_parts(job: Translation) -> tuple[str, ...]:
    return ("chosen", "rejected") if job.has_pairs else ("completion", "label")


def _set_custom_format(job: Translation, entry: DatasetEntry, custom: Section) -> None:
    """Translate a `type` that names its own columns and format strings."""
    entry.copy_columns({"field_system": "system"}, custom)
    if job.judges_answers:
        entry.copy_columns({f"field_{part}": part for part in ("prompt", *_answer_parts(job))}, custom)
    else:
        entry.columns |= {"prompt": "instruction", "completion": "output"}
        parts = {"field_instruction": "prompt", "field_input": "input", "field_output": "completion"}
        entry.copy_columns(parts, custom)
    if prompt := custom.get("system_prompt", str):
        job.set("system_prompt", prompt, "system_prompt", custom)
    elif "system_prompt" in custom:
        custom.note("not_needed", "system_prompt", "It is blank.")
    for name in custom.names():
        if name.endswith("format") and re.fullmatch(r"\{\w+\}", custom.get(name, str)):
            custom.note("different", name, "The column is put into the model's chat template.")
        elif name.endswith("format"):
            message = (
                "The model's chat template is used. To keep this format's words, write a template over the "
                'data\'s columns, such as columns.prompt: "Question: {question}".'
            )
            custom.note("unsupported", name, message)


def _set_message_keys(job: Translation, section: Section) -> None:
    keys = section.child("message_property_mappings")
    for key, usual in readable_keys(job).items():
        check_message_key(section, f"message_field_{key}", usual)
        check_message_key(keys, key, usual)
    check_message_key(section, "message_field_training", ("train", "training", "weight"))
    for ours, names in section.get("roles", dict[str, list[str]], {}).items():
        for theirs in names:
            add_role(job, theirs, ours, section, "roles")


def _set_template_kwargs(job: Translation) -> None:
    if kwargs := job.source.get("chat_template_kwargs", dict[str, Scalar | None]):
        job.set("chat_template_kwargs", kwargs, "chat_template_kwargs")
