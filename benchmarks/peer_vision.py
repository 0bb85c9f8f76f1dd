"""TRL's SFTTrainer on a table of pictures, questions and answers, with the adapter on the language model.

python benchmarks/peer_vision.py JOB.json OUTPUT
"""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer


def dataset(table: Path) -> Dataset:
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
            "images": [str(table.parent / row["image"])],
        }
        for row in csv.DictReader(table.read_text().splitlines())
    ]
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def main(job: dict[str, Any], output: Path) -> None:
    processor = AutoProcessor.from_pretrained(job["base_model"], size={"longest_edge": job["longest_edge"]})
    model = AutoModelForImageTextToText.from_pretrained(job["base_model"], dtype=getattr(torch, job["dtype"]))
    torch.manual_seed(job["seed"])
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM")
    settings = SFTConfig(
        output_dir=str(output),
        per_device_train_batch_size=job["at_once"],
        gradient_accumulation_steps=job["batch_size"] // job["at_once"],
        num_train_epochs=job["num_epochs"],
        learning_rate=job["learning_rate"],
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = get_peft_model(model, lora, autocast_adapter_dtype=not job.get("half_adapter"))
    trainer = SFTTrainer(
        model, settings, train_dataset=dataset(Path(job["dataset_path"])), processing_class=processor
    )
    seconds = trainer.train().metrics["train_runtime"] / trainer.state.global_step
    trainer.save_model()
    lines = [
        {"loss": each["loss"], "seconds": seconds} for each in trainer.state.log_history if "loss" in each
    ]
    (output / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (output / "report.json").write_text(json.dumps({"processor": type(processor.image_processor).__name__}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
