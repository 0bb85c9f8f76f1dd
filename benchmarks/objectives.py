"""Whether distillation brings a student nearer to its teacher, and which learning rates suit each objective.

python -m benchmarks.objectives DATA distill
python -m benchmarks.objectives DATA kto orpo simpo
"""

import argparse
import json
import random
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import loraworks
from benchmarks.runs import LORAWORKS, MODEL

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMMON = {
    "batch_size": 8,
    "num_epochs": 1,
    "warmup_ratio": 0.1,
    "eval_steps": 10**6,
    "micro_batch_tokens": 1024,
}
HELD_OUT = 40

Row = dict[str, Any]


def read_rows(data: Path, count: int) -> list[Row]:
    rows = json.loads((data / "preferences/instruction-data-with-preference.json").read_text())
    rows = random.Random(0).sample([row for row in rows if row["chosen"] != row["rejected"]], count)
    return [
        {
            "prompt": f"{row['instruction']}\n\n{row['input']}".strip(),
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in rows
    ]


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def teachers_answers(teacher: str, prompts: list[Row], scratch: Path) -> list[Row]:
    """Its own answers are the text on which supervised training does best. Unfinished ones are left out."""
    file, answers = write_rows(scratch / "prompts.jsonl", prompts), scratch / "answers.jsonl"
    predict = [*LORAWORKS, "predict", teacher, file, "--output", str(answers), "--set", "max_new_tokens=64"]
    subprocess.run(predict, check=True, stdout=subprocess.DEVNULL)
    rows = map(json.loads, answers.read_text().splitlines())
    return [
        {"prompt": r["prompt"], "completion": r["completion"]} for r in rows if r["finish_reason"] == "stop"
    ]


@torch.no_grad()
def log_probabilities(model: Any, tokenizer: Any, rows: list[Row]) -> list[torch.Tensor]:
    """Return each answer's next-token distributions over the whole vocabulary, from stock transformers."""
    found = []
    for row in rows:
        turns = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"], add_special_tokens=False)["input_ids"]
        logits = model(input_ids=torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits
        found.append(logits[0].float().log_softmax(1))
    return found


def distill(data: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    prompts = [{"prompt": row["prompt"]} for row in read_rows(data, arguments.rows)]
    rows = teachers_answers(arguments.teacher, prompts, scratch)
    held_out, file = rows[:HELD_OUT], write_rows(scratch / "train.jsonl", rows[HELD_OUT:])
    print(f"{len(rows) - len(held_out)} answers are trained on, and {len(held_out)} are held out.")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    expected = log_probabilities(AutoModelForCausalLM.from_pretrained(arguments.teacher), tokenizer, held_out)

    def print_row(name: str, rate: object, adapter: Path | None) -> None:
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
        own = log_probabilities(
            PeftModel.from_pretrained(model, adapter) if adapter else model, tokenizer, held_out
        )
        divergences = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in zip(expected, own, strict=True)])
        print(f"| {name} | {rate} | {divergences.mean():.4f} |", flush=True)

    print("| student | learning rate | held-out KL for each token |\n|---|---|---|")
    print_row("untrained", "", None)
    job = COMMON | {"base_model": arguments.model, "dataset_path": file, "eval_fraction": 0}
    for name, changes in (("sft", {}), ("distill", {"teacher_model": arguments.teacher})):
        for rate in arguments.rates or (3e-4, 1e-3, 3e-3):
            loraworks.train(job | changes | {"learning_rate": rate}, output := scratch / f"{name}-{rate}")
            print_row(name, f"{rate:g}", output / "adapter")


def rates(objective: str, data: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    rows = read_rows(data, arguments.rows)
    if objective == "kto":  # one answer for each prompt, as in a log of votes
        sides = [("chosen", True), ("rejected", False)] * len(rows)
        pairs = zip(rows, sides, strict=False)
        rows = [
            {"prompt": row["prompt"], "completion": row[side], "label": label} for row, (side, label) in pairs
        ]
    job = COMMON | {
        "base_model": arguments.model,
        "objective": objective,
        "dataset_path": write_rows(scratch / "train.jsonl", rows[HELD_OUT:]),
        "eval_dataset_path": write_rows(scratch / "held_out.jsonl", rows[:HELD_OUT]),
    }
    if objective != "orpo":  # a weight that is too small to matter, so that the perplexity is logged
        job["next_token_weight"] = 1e-9
    print(
        "| objective | learning rate | held-out loss | margin | perplexity of the good answers |\n"
        + "|---" * 5
        + "|"
    )
    for rate in arguments.rates or (1e-4, 3e-4, 1e-3):
        report = loraworks.train(job | {"learning_rate": rate}, scratch / f"{objective}-{rate}")
        names = "loss", "margin/kto" if objective == "kto" else "margin/preference", "perplexity"
        cells = [f"{report['held_out_before'][n]:.3g} to {report['held_out_after'][n]:.3g}" for n in names]
        print(f"| {objective} | {rate:g} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with preferences/")
    parser.add_argument("objectives", nargs="+", choices=["distill", "kto", "orpo", "simpo"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument("--rows", type=int, default=280, help=f"of which {HELD_OUT} are held out")
    parser.add_argument("--rates", type=float, nargs="+")
    arguments = parser.parse_args()
    for objective in arguments.objectives:
        with tempfile.TemporaryDirectory() as scratch:
            if objective == "distill":
                distill(arguments.data, Path(scratch), arguments)
            else:
                rates(objective, arguments.data, Path(scratch), arguments)


if __name__ == "__main__":
    main()
