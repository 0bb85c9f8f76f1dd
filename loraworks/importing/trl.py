"""The arguments of TRL's trainers, such as `SFTConfig`, of its `ModelConfig`, and of PEFT's `LoraConfig`."""

from loraworks.importing import training_arguments as shared
from loraworks.importing.datasets import DatasetEntry, set_datasets
from loraworks.importing.translation import Translation

_LOSSES = {"nll": "sft", "chunked_nll": "sft", "sigmoid": "dpo", "kto": "kto", "simpo": "simpo"}
_CPO_NAMES = ("simpo_gamma", "cpo_alpha")
# The first objective that has one of a config's names is taken for its own. ORPO has none that DPO lacks.
_TYPICAL_NAMES = {
    "distill": {"teacher_model_name_or_path", "lmbda"},
    "kto": {"desirable_weight", "undesirable_weight"},
    "dpo": {"beta", "max_prompt_length", "precompute_ref_log_probs", "rpo_alpha", *_CPO_NAMES},
}
_LORA_NAMES = {"r", "lora_r", "lora_alpha", "lora_target_modules", "target_modules"}
_OTHER_TRAINERS = ("num_generations", "reward_funcs")


def translate(job: Translation, objective: str | None) -> None:
    source = job.source
    _set_objective(job, objective)
    # Arguments that were collected from a script have a LoraConfig's names and no use_peft.
    is_lora = source.get("use_peft", bool, bool(_LORA_NAMES & set(source.names())))
    job.spec["method"] = "lora" if is_lora else "full"
    if "use_peft" in source or not is_lora:
        job.set("method", job.spec["method"], "use_peft")
    shared.copy_renamed(job)
    shared.set_simpo_defaults(job, "beta", next_token_weight=1)
    if "r" in source:
        shared.set_adapter_defaults(job, rank=8, alpha=8, dropout=0)
    else:
        shared.set_adapter_defaults(job, rank=16, alpha=32, dropout=0.05)
    modules = source.get_list("lora_target_modules") or source.get_list("target_modules")
    shared.set_target_modules(job, modules, "lora_target_modules target_modules")
    shared.set_quantization(job, shared.flagged_bits(job), "load_in_4bit load_in_8bit")

    if source.is_null("max_length") and not source.get("packing", bool):  # as TRL advises for pictures
        source.note("different", "max_length", "A row is still limited, by max_seq_length's default.")
    else:
        job.set_default("max_seq_length", 1024, "max_length")
    _set_data(job)
    _set_train_on(job)

    shared.set_batch(job, "per_device_train_batch_size", 8, "packing")
    job.set_default("num_epochs", 3, "num_train_epochs")
    job.set_default("learning_rate", 1e-6 if job.judges_answers else 2e-5, "learning_rate")
    shared.set_schedule(job, "lr_scheduler_type", "linear")
    shared.set_optimizer(job, "optim")
    shared.set_precision(job)
    shared.set_checkpoints(job, "early_stopping_patience")
    shared.set_trackers(job)


def _set_objective(job: Translation, asked: str | None) -> None:
    source = job.source
    if name := next((name for name in _OTHER_TRAINERS if name in source), None):
        shared.refuse_objective(job, name, "set")
    losses = source.get_list("loss_type")
    if other := [loss for loss in losses if loss not in _LOSSES]:
        shared.refuse_objective(job, "loss_type", other[0])
    by_loss = next((_LOSSES[loss] for loss in losses if _LOSSES[loss] != "sft"), None)
    if asked and by_loss and asked != by_loss:
        raise source.error("loss_type", f"is for {by_loss}, but objective is {asked}. Change one.")
    by_name = (objective for objective, names in _TYPICAL_NAMES.items() if names & set(source.names()))
    objective = asked or by_loss or next(by_name, "sft")
    # CPOConfig's own loss, unless loss_type is simpo, has no reference and no length normalisation.
    if objective == "dpo" and (name := next((name for name in _CPO_NAMES if name in source), None)):
        shared.refuse_objective(job, name, "set without loss_type: simpo")
    shared.set_objective(job, objective, "loss_type")
    if objective == "dpo" and not (asked or by_loss):
        message = "The config is taken for DPO's. If it is KTO's or ORPO's, say so with --objective."
        source.note_if_set("different", "beta", message)
    if objective == "distill":
        _check_distillation(job)


def _check_distillation(job: Translation) -> None:
    """Of `GKDConfig`, only the case in which nothing is generated has an equivalent."""
    source = job.source
    if share := source.get("lmbda", float, 0.5):
        raise source.error(
            "lmbda",
            f"is {share:g}, so the student would learn from its own answers, which cannot be imported. Set "
            "it to 0, to distil on the data's answers.",
        )
    if source.get("seq_kd", bool):
        raise source.error(
            "seq_kd",
            "cannot be imported. Have the teacher write the answers first, with `loraworks predict`.",
        )
    source.note_if_set("not_needed", "lmbda seq_kd temperature max_new_tokens", "Nothing is generated.")
    is_forward = source.get("beta", float, 0.5) == 0
    loss = "the forward KL" if is_forward else "the forward KL, which is a beta of 0,"
    source.note("different", "beta", f"The loss is {loss} on the teacher's teacher_top_k likeliest tokens.")


def _set_data(job: Translation) -> None:
    source, entries = job.source, []
    for section in source.children("datasets"):
        entries.append(entry := DatasetEntry(section))
        if files := section.get("data_files", str):
            entry.set_location("path", files, "data_files")
            section.note_if_set("not_needed", "path split", "data_files names the file.")
        else:
            entry.locate(section.get("path", str, ""), "path")
            entry.copy_hub_options({"config": "name", "split": "split"})
    if entries:
        source.note_if_set("not_needed", "dataset_name dataset_config", "datasets overrides it.")
    elif name := source.get("dataset_name", str):
        entries.append(entry := DatasetEntry(source))
        entry.locate(name, "dataset_name")
        entry.copy_hub_options({"config": "dataset_config", "split": "dataset_train_split"})
    if source.get("dataset_text_field", str) == "text":
        source.note("not_needed", "dataset_text_field", "This column is recognised without a setting.")
    else:
        for entry in entries:
            entry.copy_columns({"dataset_text_field": "text"}, source)
    set_datasets(job, entries, [])

    if source.get("eval_strategy", bool | str, "no") in ("no", False):
        job.set("eval_fraction", 0, "eval_strategy dataset_test_split")
    else:
        message = "Part of the training data is held out. To use a test split, set eval_dataset_path."
        source.note_if_set("different", "eval_strategy dataset_test_split", message)


def _set_train_on(job: Translation) -> None:
    source, names = job.source, "assistant_only_loss completion_only_loss"
    if job.judges_answers or any(source.get(name, bool) for name in names.split()):
        shared.set_train_on(job, "assistant", names)
    elif "completion_only_loss" in source:
        shared.set_train_on(job, "all", names)
    else:
        source.note(
            "different",
            "assistant_only_loss",
            "Without it, TRL trains every turn of a messages column, but only the completion of a prompt and "
            "completion. loraworks trains only answers. To train every turn, set train_on to all.",
        )
