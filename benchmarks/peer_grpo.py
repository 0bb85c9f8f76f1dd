"""TRL's GRPO trainer, without vLLM. benchmarks/grpo.py runs this in a process of its own.

python benchmarks/peer_grpo.py JOB.json OUTPUT
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepEnds(TrainerCallback):
    """TRL samples inside its training step, so the time from one step's end to the next has all the work."""

    def __init__(self, in_cpu_time: bool) -> None:
        self._clock = time.process_time if in_cpu_time else time.perf_counter
        self.times = [self._clock()]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(self._clock())


def last_number_is_right(completions: list[Any], answer: list[int], **others: Any) -> list[float]:
    found = (re.findall(r"\d+", each[0]["content"])[-1:] for each in completions)
    return [float(last == [str(right)]) for last, right in zip(found, answer, strict=True)]


def main(job: dict[str, Any], output: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(job["base_model"], dtype=getattr(torch, job["dtype"]))
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(model, lora, autocast_adapter_dtype=not job.get("half_adapter"))
    rows = map(json.loads, Path(job["dataset_path"]).read_text().splitlines())
    data = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    settings = GRPOConfig(
        str(output),
        num_generations=job["num_generations"],
        max_completion_length=job["max_completion_tokens"],
        per_device_train_batch_size=job["at_once"],
        gradient_accumulation_steps=job["batch_size"] * job["num_generations"] // job["at_once"],
        max_steps=job["max_steps"],
        learning_rate=job["learning_rate"],
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=job.get("autocast", False),
        use_cpu=True,
        **job.get("sampling", {}),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    ends = StepEnds(job["cpu_time"])
    trainer = GRPOTrainer(model, last_number_is_right, settings, data, callbacks=[ends])
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "reward" in entry]
    lines = [
        {"loss": entry["loss"], "seconds": end - start, "completion_length": entry["completions/mean_length"]}
        for entry, start, end in zip(logged, ends.times, ends.times[1:], strict=False)
    ]
    (output / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (output / "report.json").write_text("{}")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
