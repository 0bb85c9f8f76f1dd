"""What the settings of Axolotl, LlamaFactory, TRL and PEFT correspond to here.

`loraworks import` translates with these tables, and an unknown setting takes its hint from them.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase


def _by_name(groups: Mapping[str, str]) -> dict[str, str]:
    return {name: meaning for meaning, names in groups.items() for name in names.split()}


# Our setting, and the names under which other trainers take the same value.
RENAMED = _by_name(
    {
        "base_model": "base_model model_name_or_path model_name model",
        "base_model_revision": "revision_of_model model_revision",
        "name": "run_name wandb_name mlflow_run_name",
        "rank": "lora_r lora_rank r",
        "alpha": "lora_alpha",
        "dropout": "lora_dropout",
        "modules_to_save": "modules_to_save lora_modules_to_save additional_target",
        "use_dora": "use_dora peft_use_dora",
        "use_rslora": "use_rslora peft_use_rslora",
        "lora_plus_ratio": "loraplus_lr_ratio",
        "train_biases": "bias",
        "initial_adapter": "lora_model_dir adapter_name_or_path",
        "dpo_beta": "dpo_beta rl_beta pref_beta beta",
        "orpo_beta": "orpo_alpha",
        "simpo_gamma": "simpo_gamma",
        "desirable_weight": "desirable_weight kto_desirable_weight kto_chosen_weight",
        "undesirable_weight": "undesirable_weight kto_undesirable_weight kto_rejected_weight",
        "teacher_model": "teacher_model_name_or_path",
        "teacher_model_revision": "teacher_model_revision",
        "next_token_weight": "rpo_alpha pref_ftx cpo_alpha",
        "router_loss_weight": "router_aux_loss_coef moe_aux_loss_coef",
        "num_epochs": "num_epochs num_train_epochs",
        "learning_rate": "learning_rate",
        "modules_learning_rate": "embedding_lr",
        "weight_decay": "weight_decay",
        "epsilon": "adam_epsilon",
        "max_grad_norm": "max_grad_norm",
        "max_seq_length": "sequence_len cutoff_len max_length max_seq_length",
        "system_prompt": "default_system",
        "use_tf32": "tf32",
        "save_total_limit": "save_total_limit",
        "seed": "seed",
    }
)

# Our setting, and the names of those whose values have to be converted for it.
CONVERTED = _by_name(
    {
        "objective": "rl stage pref_loss loss_type",
        "method": "adapter finetuning_type use_peft",
        "quantization": "load_in_4bit load_in_8bit quantization_bit quantization_config",
        "target_modules": "lora_target_modules lora_target lora_target_linear",
        "batch_size": "micro_batch_size per_device_train_batch_size train_batch_size",
        "batch_tokens": "sample_packing packing neat_packing",
        "train_on": "train_on_inputs train_on_prompt mask_history roles_to_train completion_only_loss "
        "assistant_only_loss",
        "lr_scheduler": "lr_scheduler_type",
        "betas": "adam_beta1 adam_beta2",
        "use_8bit_optimizer": "optim optimizer",
        "mixed_precision": "bf16 fp16 bfloat16 float16 pure_bf16",
        "dataset_path": "dataset data_files train_file",
        "eval_dataset_path": "test_datasets eval_dataset validation_file",
        "eval_fraction": "val_set_size val_size",
        "overlong": "excess_length_strategy",
        "chat_template": "template chat_template_jinja chat_template_path",
        "new_tokens": "tokens add_tokens add_special_tokens",
        "columns": "dataset_text_field",
        "shuffle": "disable_shuffling shuffle_merged_datasets",
        "early_stopping": "early_stopping_patience early_stopping_steps",
        "report_to": "wandb_project use_wandb use_mlflow use_tensorboard",
    }
)

# Why no setting is needed, and for which names. `*` matches anything.
_NOT_NEEDED = _by_name(
    {
        "The output folder is given with --output, or belongs to the project": "output_dir "
        "overwrite_output_dir logging_dir save_safetensors save_only_model do_train do_eval strict",
        "The classes and the dtype are chosen from the model and the device": "model_type tokenizer_type "
        "type_of_model is_*_derived_model task_type lora_task_type peft_type inference_mode *fan_in_fan_out "
        "dtype torch_dtype bnb_4bit_compute_dtype bnb_4bit_quant_storage *use_fast* device_map resize_vocab "
        "low_cpu_mem_usage upcast_* *_full_eval",
        "The fast path chooses the attention and the other kernels": "flash_att* *_attention "
        "attn_implementation *liger* cut_cross_entropy chunked_cross_entropy* lora_*_kernel use_unsloth* "
        "unsloth_* torch_compile* use_cache",
        "Memory is measured, and each step is split or checkpointed until it fits": "auto_find_batch_size "
        "*gradient_checkpointing* activation_offloading *eval_batch_size eval_accumulation_steps gc_steps "
        "use_reentrant_gc torch_empty_cache_steps",
        "Examples are never padded and never attend to one another": "pad_to_* padding_free pad_token "
        "eval_packing eval_sample_packing sample_packing_* multipack_* packing_strategy group_by_length "
        "ignore_pad_token_for_loss average_tokens_across_devices",
        "Several devices are used by setting num_devices": "deepspeed fsdp fsdp_* ddp ddp_* local_rank",
        "The data is tokenised once, cached on disk and read from there": "dataset_prepared_path "
        "dataset_processes dataset_num_proc preprocessing_* overwrite_cache cache_dir dataloader_num_workers "
        "dataloader_p* remove_unused_columns streaming dataset_streaming buffer_size ds_type",
        "The metrics of every step are logged": "logging_* log_level* plot_loss disable_tqdm debug "
        "include_*tokens* loss_watchdog_*",
        "Evaluations and checkpoints follow eval_steps and save_steps, which have defaults": "eval_strategy "
        "evaluation_strategy save_strategy evals_per_epoch saves_per_epoch eval_on_start save_first_step",
        "Each tracker and the hub read their own environment variables": "wandb_* mlflow_* hf_hub_token "
        "hub_token hf_use_auth_token",
        "A model's own code is never run, so transformers must support the model": "trust_remote_code",
        "The reference is the model before training, and takes no extra memory": "precompute_ref_*",
    }
)

# Why loraworks cannot do it, and for which names.
_UNSUPPORTED = _by_name(
    {
        "Every row of a dataset is used. Save the rows that you want as a file of their own": "max_samples "
        "num_samples shards shards_idx skip",
        "A job resumes only from its own checkpoints. To continue from an adapter, set initial_adapter": (
            "resume_from_checkpoint auto_resume_from_checkpoints"
        ),
        "Training uploads nothing to the hub": "push_to_hub hub_*",
        "The tokenizer and its special tokens are always the model's own": "special_tokens eos_token "
        "eot_tokens tokenizer_config added_tokens_overrides",
        "The model's configuration is not changed": "rope_scaling overrides_of_model_config model_config "
        "shift_attn",
        "NEFTune is not implemented": "neftune_noise_alpha",
        "The optimiser is always AdamW": "*galore* *apollo* *badam* use_muon use_adam_mini optim_args",
        "The schedule is cosine or linear down to 0, or constant": "lr_scheduler_kwargs cosine_* lr_groups",
        "The adapter always has LoRA's standard initialisation": "pissa_* loftq_config init_lora_weights "
        "peft_init_lora_weights relora*",
        "Single layers cannot be frozen. Choose what is adapted with target_modules": "freeze_trainable_* "
        "unfrozen_parameters *layers_to_transform",
        "The loss has no label smoothing": "*label_smoothing*",
        "The reference is always the model as it was before training": "ref_model* sync_ref_model",
        "The prompt and the answer have one limit together, max_seq_length": "max_prompt_len*",
        "An answer in the data is limited by max_seq_length, and a sampled one by max_completion_tokens": (
            "max_completion_length"
        ),
        "Plugins are not run": "plugins",
        "An epoch's last step always takes the examples that are left": "dataloader_drop_last",
    }
)

# Settings that have no equivalent here, and those of their values that describe what loraworks always does.
FIXED: dict[str, tuple[object, ...]] = {
    "bnb_4bit_quant_type": ("nf4",),
    "quantization_type": ("nf4",),
    "quantization_method": ("bnb", "bitsandbytes"),
    "bnb_4bit_use_double_quant": (True,),
    "use_bnb_nested_quant": (True,),
    "double_quantization": (True,),
    "init_lora_weights": (True,),
    "disable_dropout": (True,),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "truncation_mode": ("keep_start",),
    "metric_for_best_model": ("loss", "eval_loss"),
    "greater_is_better": (False,),
    "mix_strategy": ("concat",),
}


def why_not_needed(name: str) -> str | None:
    return _first_match(name, _NOT_NEEDED)


def why_unsupported(name: str) -> str | None:
    return _first_match(name, _UNSUPPORTED)


def _first_match(name: str, reasons: Mapping[str, str]) -> str | None:
    return next((f"{reason}." for pattern, reason in reasons.items() if fnmatchcase(name, pattern)), None)


def hint_for_foreign_name(name: str) -> str | None:
    """Return what to do about another trainer's setting, or None if the name is not known as one."""
    if name in ("beta", "rl_beta", "pref_beta"):
        return "Each objective has its own: dpo_beta, orpo_beta, simpo_beta or kto_beta."
    if ours := RENAMED.get(name) or CONVERTED.get(name):
        return f'Did you mean "{ours}"? `loraworks import CONFIG` translates another trainer\'s config.'
    if reason := why_not_needed(name) or why_unsupported(name):
        return f"{reason} Leave {name} out."
    return "It cannot be changed here, so leave it out." if name in FIXED else None
