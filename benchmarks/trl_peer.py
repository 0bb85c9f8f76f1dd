"""TRL's SFTTrainer on a file of questions and answers. versus_trl.py runs this in a capped process."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def tokenized(tokenizer: Any, row: dict[str, str]) -> dict[str, list[int]]:
    """Loss on the answer and its terminator, as loraworks has it."""
    turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    prompt = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(turns)["input_ids"]
    end = ids.index(tokenizer.eos_token_id, prompt)
    return {
        "input_ids": ids,
        "labels": [token if prompt <= i <= end else -100 for i, token in enumerate(ids)],
    }


def main(spec: dict[str, Any], output: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(spec["base_model"])
    rows = [json.loads(line) for line in Path(spec["dataset_path"]).read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(spec["base_model"], dtype=torch.bfloat16)
    torch.manual_seed(42)  # loraworks' default seed, so both start from the same adapter
    model = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    settings = SFTConfig(
        output_dir=str(output),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=spec["batch_size"],
        gradient_checkpointing=False,
        bf16=spec["autocast"],
        use_cpu=True,
        max_steps=spec["max_steps"],
        learning_rate=2e-4,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    timer = Timer()
    data = Dataset.from_list([tokenized(tokenizer, row) for row in rows])
    trainer = SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[timer])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    lines = [json.dumps({"loss": loss, "seconds": s}) for loss, s in zip(losses, timer.seconds, strict=True)]
    (output / "metrics.jsonl").write_text("\n".join(lines))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
