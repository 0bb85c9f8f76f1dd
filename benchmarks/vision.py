"""SmolVLM on drawn forms: whether it learns to read a field, and a whole job's time against TRL's.

python -m benchmarks.vision learn
python -m benchmarks.vision speed [--forms N] [--edge PIXELS] [--peers NAME ...]
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import openai
from PIL import Image

from benchmarks import runs
from examples import forms
from tests.support import vision
from tests.support.service import Service

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = 512
# TRL's settings. `at_once` is how many examples share a forward and backward pass.
_DTYPES: dict[str, dict[str, Any]] = {
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "bf16-adapter": {"dtype": "bfloat16", "half_adapter": True},
}
PEERS = {f"{name}-{n}": dtype | {"at_once": n} for name, dtype in _DTYPES.items() for n in (1, 2, 4, 8)}


def _conversations(table: Path) -> list[list[dict[str, Any]]]:
    return [
        vision.chat([Image.open(table.parent / row["image"]), row["question"]], row["answer"])["messages"]
        for row in csv.DictReader(table.read_text().splitlines())
    ]


def learn(folder: Path) -> None:
    """Everything goes through the stock OpenAI client."""
    train, test = (_conversations(forms.write(folder, *each)) for each in (("train", 120), ("test", 50)))
    (home := folder / "home").mkdir()
    with Service(home, folder) as service:
        client, started = openai.OpenAI(base_url=f"{service.url}/v1", api_key="none"), time.monotonic()
        rows = "".join(json.dumps({"messages": messages}) + "\n" for messages in train)
        file = client.files.create(file=("forms.jsonl", rows.encode()), purpose="fine-tune")
        settings = {
            "max_image_pixels": TILE**2,
            "batch_size": 8,
            "learning_rate": 1.8e-3,
            "warmup_ratio": 0.1,
        }
        job = client.fine_tuning.jobs.create(model=MODEL, training_file=file.id, extra_body=settings)
        while (job := client.fine_tuning.jobs.retrieve(job.id)).status not in ("succeeded", "failed"):
            time.sleep(2)
        if not job.fine_tuned_model:
            raise SystemExit(job.error)
        print(f"The job took {time.monotonic() - started:.0f} s, with {job.hyperparameters}.")

        print("| model | pictures | exact match | has the code |\n|---|---|---|---|")
        codes, base = [messages[-1]["content"] for messages in test], f"{job.id}:base"
        for model, shift in ((base, 0), (job.fine_tuned_model, 0), (job.fine_tuned_model, 1)):
            answers = [_answer(client, model, messages[:-1]) for messages in test[shift:] + test[:shift]]
            pairs = list(zip(answers, codes, strict=True))
            exact, found = sum(a == code for a, code in pairs), sum(code in a for a, code in pairs)
            names = "base" if model == base else "fine-tuned", "shuffled" if shift else "their own"
            print(f"| {' | '.join(names)} | {exact / len(test):.0%} | {found / len(test):.0%} |", flush=True)


def _answer(client: openai.OpenAI, model: str, messages: Any) -> str:
    reply = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=24)
    return (reply.choices[0].message.content or "").strip()


def speed(folder: Path, count: int, edge: int, peers: list[str]) -> None:
    """Each time is a whole process's, from its imports to its saved adapter, with empty caches."""
    spec = {
        "base_model": MODEL,
        "dataset_path": str(forms.write(folder, "train", count)),
        "max_image_pixels": edge**2,
        "num_epochs": 3,
        "batch_size": 8,
        "learning_rate": 2e-4,
        "eval_fraction": 0,
        "shuffle": False,
        "seed": 42,
        "device": "cpu",
    }
    print("| trainer | whole job, s | times the first | peak MiB | first loss | last loss |")
    print("|---|---|---|---|---|---|")
    first = runs.ours(spec)
    _print_row("loraworks", first, first)
    for name in peers:
        run = runs.script("peer_vision.py", spec | PEERS[name] | {"longest_edge": edge}, **runs.OUR_ALLOCATOR)
        _print_row(f"TRL, {name}, {run.report['processor']}", run, first)


def _print_row(name: str, run: runs.Run, first: runs.Run) -> None:
    times = f"{run.whole_seconds:.0f} | {run.whole_seconds / first.whole_seconds:.2f}"
    losses = f"{run.losses[0]:.3f} | {run.losses[-1]:.3f}"
    print(f"| {name} | {times} | {run.peak_bytes >> 20:,} | {losses} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["learn", "speed"])
    parser.add_argument("--forms", type=int, default=48, help="for speed")
    parser.add_argument("--edge", type=int, default=TILE, help=f"for speed, a multiple of {TILE}")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["fp32-1", "fp32-4"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.which == "learn":
            learn(Path(scratch))
        else:
            speed(Path(scratch), arguments.forms, arguments.edge, arguments.peers)


if __name__ == "__main__":
    main()
