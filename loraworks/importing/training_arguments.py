"""The settings that the three trainers share, because all of them build on transformers and PEFT."""

from typing import Annotated, Any

from pydantic import Field

from loraworks.importing.translation import Scalar, Translation
from loraworks.spec import Spec, Tag, foreign_names
from loraworks.spec.objectives import foreign_settings
from loraworks.spec.trackers import TRACKERS

_Count = Annotated[int, Field(ge=1)]
_Amount = Annotated[float, Field(ge=0)]
_WHOLE_NUMBERS = ("rank", "max_seq_length", "save_total_limit", "seed")
_NUMBERS = (
    *("alpha", "dropout", "lora_plus_ratio", "next_token_weight", "router_loss_weight"),
    *("dpo_beta", "orpo_beta", "simpo_gamma", "desirable_weight", "undesirable_weight"),
    *("num_epochs", "learning_rate", "modules_learning_rate", "weight_decay", "epsilon", "max_grad_norm"),
)
# The objectives in which each name for the next-token loss's weight has an effect.
_NEXT_TOKEN_WEIGHTS = {"rpo_alpha": "dpo", "cpo_alpha": "simpo", "pref_ftx": "dpo kto orpo simpo"}
_SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant_with_warmup": "constant",
    "constant": "constant",
}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")


def refuse_objective(job: Translation, name: str, value: object) -> None:
    """Refuse a config for a kind of training that its translation would silently replace with another."""
    raise job.source.error(
        name,
        f"is {str(value)[:40]}, but only supervised fine-tuning, standard DPO, KTO, ORPO, SimPO and "
        "distillation on the data's own answers can be imported.",
    )


def set_objective(job: Translation, objective: str, names: str) -> None:
    """Set the objective, which `names` gave. Two of them follow from the data, and need no setting."""
    job.objective = objective
    if objective in ("sft", "dpo"):
        job.source.note_if_set("not_needed", names, "The objective follows from the shape of the data.")
    else:
        job.set("objective", objective, names)


def set_simpo_defaults(job: Translation, beta_name: str, next_token_weight: float) -> None:
    """Write out SimPO's defaults, which the other trainers share with their other losses for pairs."""
    if job.objective == "simpo":
        job.set_default("simpo_beta", 0.1, beta_name)
        if next_token_weight:
            job.set_default("next_token_weight", next_token_weight, "cpo_alpha")


def copy_renamed(job: Translation) -> None:
    """Copy each setting that differs from ours only in its name. `method` must have been set."""
    source, lora_only = job.source, Spec.fields_with(Tag.LORA_ONLY)
    for name in source.names():
        if not (ours := foreign_names.RENAMED.get(name)):
            continue
        kind = int if ours in _WHOLE_NUMBERS else float if ours in _NUMBERS else Scalar | list[str]
        value: Any = source.get(name, kind)
        if ours == "dpo_beta" and job.judges_answers:  # the others have one beta for every objective
            ours = f"{job.objective}_beta"
        if ours in lora_only and job.spec["method"] == "full":
            source.note("not_needed", name, "Full fine-tuning has no adapter.")
        elif name == "beta" and job.objective == "distill":
            continue  # it means something else there
        elif ours in foreign_settings(job.objective) or job.objective not in _NEXT_TOKEN_WEIGHTS.get(
            name, job.objective
        ):
            source.note("not_needed", name, f"It does not apply to {job.objective}.")
        elif name == "pref_ftx" and job.objective == "orpo":  # which adds to ORPO's own next-token loss
            job.set(ours, 1 + value, name)
        elif job.spec.get(ours, value) != value:
            raise source.error(name, f"contradicts another setting that also means {ours}. Keep one.")
        else:
            job.set(ours, value, name)


def set_adapter_defaults(job: Translation, rank: int, alpha: float | None, dropout: float) -> None:
    """Write out the other trainer's defaults for LoRA. An `alpha` of None means twice the rank."""
    if job.spec["method"] == "full" or "initial_adapter" in job.spec:
        return
    job.set_default("rank", rank, "lora_r")
    job.set_default("alpha", alpha or 2 * job.spec["rank"], "lora_alpha")
    job.set_default("dropout", dropout, "lora_dropout")


def set_target_modules(job: Translation, modules: list[str], names: str) -> None:
    """Translate the adapted layers. An empty list means PEFT's default for the architecture."""
    if job.spec["method"] == "full":
        job.source.note_if_set("not_needed", names, "Full fine-tuning has no adapter.")
    elif modules:
        job.set("target_modules", "all-linear" if modules in (["all"], ["all-linear"]) else modules, names)
    elif "initial_adapter" not in job.spec:
        job.spec["target_modules"] = ["q_proj", "v_proj"]
        job.source.note(
            "different",
            names.split()[0],
            "Without it, PEFT chooses modules by architecture. target_modules is set to q_proj and v_proj, "
            "its choice for Llama, Qwen, Mistral and Gemma.",
        )


def set_quantization(job: Translation, bits: int | None, names: str) -> None:
    if bits in (4, 8) and job.spec["method"] == "lora":
        job.set("quantization", f"{bits}bit", names)
    elif bits:
        job.source.note_if_set("unsupported", names, "Only LoRA can be quantised, and only to 4 or 8 bits.")


def flagged_bits(job: Translation) -> int | None:
    return next((bits for bits in (4, 8) if job.source.get(f"load_in_{bits}bit", bool)), None)


def set_batch(
    job: Translation, name: str, default: int, packing: str, packs_by_default: bool = False
) -> None:
    """Set the size of a step. The other trainers count it for each device, and count packed rows as one.

    `packing` names the settings that turn packing on. `max_seq_length` must have been set.
    """
    source = job.source
    rows = source.get(name, _Count, default) * job.devices
    accumulation = source.get("gradient_accumulation_steps", _Count, 1)
    flags = [source.get(each, bool) for each in packing.split()]
    is_packed = any(flags) or (packs_by_default and flags[0] is None)
    if is_packed and not job.judges_answers:
        length = job.spec["max_seq_length"]
        why = f", from {rows * accumulation} packed rows of {length} tokens on {job.devices} device(s)"
        names = f"{name} gradient_accumulation_steps {packing}"
        job.set("batch_tokens", rows * accumulation * length, names, why=why)
        return
    if is_packed:
        source.note_if_set("not_needed", packing, "Only supervised fine-tuning is packed there.")
    job.set("batch_size", rows, name, why=f", for {job.devices} device(s)")
    if "gradient_accumulation_steps" in source:
        job.set("gradient_accumulation_steps", accumulation, "gradient_accumulation_steps")


def set_train_on(job: Translation, turns: str, names: str) -> None:
    if job.judges_answers:
        job.source.note_if_set("not_needed", names, "The objective decides which tokens are trained.")
    elif turns != "assistant" or any(name in job.source for name in names.split()):
        job.set("train_on", turns, names)


def set_schedule(job: Translation, name: str, default: str) -> None:
    source = job.source
    schedule = source.get(name, str, default)
    if schedule in _SCHEDULES:
        job.set("lr_scheduler", _SCHEDULES[schedule], name)
    else:
        job.spec["lr_scheduler"] = nearest = "cosine" if "cosine" in schedule else "linear"
        source.note("unsupported", name, f"There is no {schedule[:40]} schedule, so {nearest} is used.")

    steps = source.get("warmup_steps", _Amount, 0)
    if schedule == "constant":
        source.note_if_set("not_needed", "warmup_steps warmup_ratio", "The constant schedule ignores it.")
    elif steps:  # transformers reads a value below 1 as a ratio
        job.set("warmup_steps" if steps >= 1 else "warmup_ratio", int(steps) or steps, "warmup_steps")
        source.note_if_set("not_needed", "warmup_ratio", "warmup_steps overrides it.")
    elif "warmup_steps" in source or "warmup_ratio" in source:
        job.set("warmup_ratio", source.get("warmup_ratio", _Amount, 0), "warmup_ratio warmup_steps")

    if (max_steps := source.get("max_steps", int, -1)) > 0:
        job.set("max_steps", max_steps, "max_steps")
    else:
        source.note_if_set("not_needed", "max_steps", "It is turned off.")


def set_optimizer(job: Translation, name: str) -> None:
    source = job.source
    optimizer = source.get(name, str)
    if optimizer in _ADAMW_8BIT:
        job.set("use_8bit_optimizer", True, name)
    elif optimizer in _ADAMW:
        source.note("not_needed", name, "The optimiser is always AdamW.")
    elif optimizer:
        source.note("unsupported", name, "AdamW is used in its place, and may need another learning rate.")
    if "adam_beta1" in source or "adam_beta2" in source:
        betas = [source.get("adam_beta1", float, 0.9), source.get("adam_beta2", float, 0.999)]
        job.set("betas", betas, "adam_beta1 adam_beta2")


def set_precision(job: Translation) -> None:
    source, names = job.source, "bf16 bfloat16 pure_bf16 fp16 float16"
    given = {name: source.get(name, bool | str) for name in names.split() if name in source}
    if chosen := next((name for name, value in given.items() if value is True), None):
        job.set("mixed_precision", "bf16" if "bf" in chosen else "fp16", names)
    elif given:
        job.set("mixed_precision", "no" if given.get("bf16") is False else "auto", names)


def set_held_out(job: Translation, name: str) -> None:
    """Set the validation split. The other trainers have none unless it is asked for."""
    size = job.source.get(name, _Amount, 0)
    if "eval_dataset_path" in job.spec:
        job.source.note_if_set("not_needed", name, "The held-out data is a file of its own.")
    elif size < 1:
        job.set("eval_fraction", size, name)
    else:
        job.spec["eval_fraction"] = "auto"
        job.source.note("different", name, "It counts rows. Set eval_fraction to the share that you want.")


def set_checkpoints(job: Translation, patience_name: str) -> None:
    """Set when to evaluate, save and stop. The held-out data must have been set."""
    source = job.source
    patience = source.get(patience_name, int)
    needs_held_out = f"eval_steps load_best_model_at_end {patience_name}"
    has_held_out = job.spec.get("eval_fraction") != 0
    for name in ("eval_steps", "save_steps") if has_held_out else ("save_steps",):
        if (steps := source.get(name, _Amount, 0)) >= 1:
            job.set(name, int(steps), name)
        else:
            source.note_if_set("different", name, "It is not a number of steps, so the default is used.")
    if not has_held_out:
        source.note_if_set("not_needed", needs_held_out, "There is no held-out data.")
        return
    if "load_best_model_at_end" in source:
        job.set(
            "load_best_model_at_end", source.get("load_best_model_at_end", bool), "load_best_model_at_end"
        )
    if patience:
        job.set("early_stopping", {"patience": patience}, patience_name)


def set_trackers(job: Translation) -> None:
    wanted = [name for name in job.source.get_list("report_to") if name != "none"]
    if "report_to" in job.source:
        job.set("report_to", [name for name in TRACKERS if name in wanted], "report_to")
    if set(wanted) - set(TRACKERS):
        job.source.note("unsupported", "report_to", f"The only trackers are {', '.join(TRACKERS)}.")
