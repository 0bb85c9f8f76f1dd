"""Another trainer on sequences that are already tokenised. The benchmarks run this in a process of its own.

python benchmarks/peer.py JOB.json OUTPUT
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

JOB = json.loads(Path(sys.argv[1]).read_text())
if JOB["trainer"] == "unsloth":
    import unsloth  # first, as it patches the others

import torch  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback  # noqa: E402

ON_GPU = JOB["device"] == "cuda"
Rows = list[dict[str, list[int]]]


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def adapted_model() -> Any:
    dtype, lora = getattr(torch, JOB["dtype"]), {"r": 16, "lora_alpha": 32}
    if JOB["trainer"] == "unsloth":
        fast = unsloth.FastLanguageModel
        model, _ = fast.from_pretrained(JOB["base_model"], dtype=dtype, load_in_4bit=False)
        return fast.get_peft_model(model, use_gradient_checkpointing=False, **lora)
    model = AutoModelForCausalLM.from_pretrained(
        JOB["base_model"], dtype=dtype, device_map={"": JOB["device"]}
    )
    torch.manual_seed(42)  # loraworks' default seed, so both start from the same adapter
    return get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **lora))


def summed_loss(model: Any, rows: Rows) -> torch.Tensor:
    width = max(len(row["input_ids"]) for row in rows)

    def padded(lists: Any, value: int) -> torch.Tensor:
        return torch.tensor([each + [value] * (width - len(each)) for each in lists], device=model.device)

    ids, labels = padded((r["input_ids"] for r in rows), 0), padded((r["labels"] for r in rows), -100)
    mask = padded(([1] * len(r["input_ids"]) for r in rows), 0)
    return model(
        input_ids=ids, attention_mask=mask, labels=labels, num_items_in_batch=1, use_cache=False
    ).loss


def trained_tokens(rows: Rows) -> int:
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def with_peft(model: Any, rows: Rows, timer: Timer) -> list[float]:
    """The loop that one would write by hand."""
    trained, per_step, at_once = (
        [p for p in model.parameters() if p.requires_grad],
        JOB["per_step"],
        JOB["at_once"],
    )
    optimizer, losses = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, JOB["steps"])
    for first in range(0, len(rows), per_step):
        timer.on_step_begin()
        step, total = rows[first : first + per_step], torch.zeros((), device=model.device)
        for start in range(0, per_step, at_once):
            with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
                loss = summed_loss(model, step[start : start + at_once]) / trained_tokens(step)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(total.item())
        timer.on_step_end()
    return losses


def as_pair(sides: Any) -> dict[str, list[int]]:
    chosen, rejected = ([label for label in side["labels"] if label != -100] for side in sides)
    start = [label != -100 for label in sides[0]["labels"]].index(True)
    return {"prompt_ids": sides[0]["input_ids"][:start], "chosen_ids": chosen, "rejected_ids": rejected}


def with_trl(model: Any, rows: Rows, timer: Timer, output: Path) -> list[float]:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    class TokenizedDPOTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *others: Any) -> Any:
            return dataset

    pairs = JOB["trainer"] == "trl_dpo"
    settings = (DPOConfig if pairs else SFTConfig)(
        output_dir=str(output),
        per_device_train_batch_size=JOB["at_once"],
        gradient_accumulation_steps=JOB["per_step"] // JOB["at_once"],
        gradient_checkpointing=JOB.get("checkpointing", False),
        bf16=JOB.get("autocast", ON_GPU),
        use_cpu=not ON_GPU,
        max_length=None,
        max_steps=JOB["steps"],
        learning_rate=2e-4,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer, data = (
        AutoTokenizer.from_pretrained(JOB["base_model"]),
        Dataset.from_list(list(map(as_pair, rows)) if pairs else rows),
    )
    trainer = (TokenizedDPOTrainer if pairs else SFTTrainer)(
        model, args=settings, train_dataset=data, processing_class=tokenizer, callbacks=[timer]
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(output: Path) -> None:
    model, timer, rows = adapted_model(), Timer(), JOB["rows"]
    losses = (
        with_peft(model, rows, timer) if JOB["trainer"] == "peft" else with_trl(model, rows, timer, output)
    )
    output.mkdir(exist_ok=True)
    lines = [json.dumps({"loss": loss, "seconds": s}) for loss, s in zip(losses, timer.seconds, strict=True)]
    (output / "metrics.jsonl").write_text("\n".join(lines))
    report = {"peak_memory_bytes": torch.cuda.max_memory_reserved() if ON_GPU else None}
    if held_out := JOB.get("held_out"):
        with torch.no_grad():
            total = sum(summed_loss(model.eval(), [row]).item() for row in held_out)
        report["eval_loss_after"] = total / trained_tokens(held_out)
    (output / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[2]))
