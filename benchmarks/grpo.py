"""GRPO on made-up timetables: whether it learns, and a step's time against TRL's.

python -m benchmarks.grpo learn [--steps N] [--learning-rate RATE]
python -m benchmarks.grpo speed [--steps N] [--prompts N] [--cpu-time] [--peers NAME ...]
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import loraworks
from benchmarks import runs, timetables

# TRL's settings. `at_once` is how many answers share a forward and backward pass.
PEERS: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": "bfloat16", "at_once": 8},
    "bf16-adapter": {"dtype": "bfloat16", "at_once": 8, "half_adapter": True},
    "bf16-adapter-16": {"dtype": "bfloat16", "at_once": 16, "half_adapter": True},
    "bf16-adapter-4": {"dtype": "bfloat16", "at_once": 4, "half_adapter": True},
    "bf16-adapter-static": {
        "dtype": "bfloat16",
        "at_once": 8,
        "half_adapter": True,
        "sampling": {"cache_implementation": "static"},
    },
    "bf16-autocast": {"dtype": "bfloat16", "at_once": 8, "autocast": True},
    "fp32": {"dtype": "float32", "at_once": 8},
}


def job(folder: Path, steps: int, held_out: int) -> dict[str, Any]:
    """No prompt is trained on twice, and none of the held-out ones at all."""
    (train := folder / "train.jsonl").write_text(timetables.as_jsonl(max(64, 8 * steps), seed=1))
    (test := folder / "test.jsonl").write_text(timetables.as_jsonl(held_out, seed=2))
    spec = {
        "base_model": runs.MODEL,
        "dataset_path": str(train),
        "grader": {"type": "number", "reference": "{{item.answer}}"},
        "num_generations": 8,
        "max_completion_tokens": 20,
        "batch_size": 8,
        "max_steps": steps,
    }
    return spec | ({"eval_dataset_path": str(test)} if held_out else {"eval_fraction": 0})


def _reward(report: dict[str, Any], when: str) -> str:
    low, high = report[f"held_out_intervals_{when}"]["reward"]
    return f"{report[f'held_out_{when}']['reward']:.3f} ({low:.2f} to {high:.2f})"


def _mentions(run: Path) -> float:
    """Return the greedy score that the base model would have if the form of its answers did not matter."""
    rows = map(json.loads, (run / "evaluations/exact_match.jsonl").read_text().splitlines())
    return statistics.fmean(row["expected"] in re.findall(r"\d+", row["base"]) for row in rows)


def learn(folder: Path, steps: int, rate: float | None) -> None:
    """Greedy answers show what was gained beyond a surer way of sampling."""
    spec, started = job(folder, steps, held_out=128), time.monotonic()
    greedy = {"kind": "exact_match", "path": spec["eval_dataset_path"], "answer_pattern": r"\d+"}
    spec |= {"eval_steps": steps // 2, "evaluations": [greedy | {"max_new_tokens": 20}]}
    spec |= {"learning_rate": rate, "warmup_ratio": 0.1} if rate else {}
    report = loraworks.train(spec, folder / "run")
    minutes, cpu_minutes = (time.monotonic() - started) / 60, time.process_time() / 60
    print(
        f"{minutes:.1f} minutes, and {cpu_minutes:.1f} of CPU time, on {torch.get_num_threads()} thread(s)."
    )
    print(f"The learning rate was {report['spec']['learning_rate']}.")
    print(f"Held-out reward: {_reward(report, 'before')} before, and {_reward(report, 'after')} after.")
    for line in map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()):
        if "eval_reward" in line:
            print(f"At step {line['step']}, it was {line['eval_reward']:.3f}.")
    (scores,) = report["evaluations"]
    print(
        f"Greedy answers: {scores['base']['value']:.3f} right before, {scores['result']['value']:.3f} after."
    )
    print(f"The right number was anywhere in {_mentions(folder / 'run'):.3f} of the base model's.")
    print("Verdicts:", [verdict["code"] for verdict in report["verdicts"]])


def speed(folder: Path, steps: int, prompts: int, cpu_time: bool, peers: list[str]) -> None:
    """At TRL's default learning rate, so that both keep sampling from what is nearly the same model."""
    spec = job(folder, steps, held_out=0) | {"shuffle": False, "learning_rate": 1e-6, "batch_size": prompts}
    ours = partial(runs.script, "in_cpu_time.py", **runs.OUR_ALLOCATOR) if cpu_time else runs.ours
    # This gives nearly every answer another reward, so that no group is left out of the backward pass.
    graded_finely = {"type": "text_similarity", "reference": "{{item.prompt}}"}
    results = {"loraworks": ours(spec)} if "ours" in peers else {}
    if "every-group" in peers:
        results["loraworks, training on every group"] = ours(spec | {"grader": graded_finely})
    for name in filter(PEERS.__contains__, peers):
        peer = spec | PEERS[name] | {"cpu_time": cpu_time}
        results[f"TRL, {name}"] = runs.script("peer_grpo.py", peer, **runs.OUR_ALLOCATOR)
    first = statistics.mean(next(iter(results.values())).seconds)
    print("| trainer | seconds a step | times the first | tokens an answer | groups trained | peak MiB |")
    print("|---|---|---|---|---|---|")
    for name, run in results.items():
        length = statistics.mean(line["completion_length"] for line in run.lines[1:])
        trained = 1 - statistics.mean(line.get("no_signal_share", 0) for line in run.lines[1:])
        ratio, peak = statistics.mean(run.seconds) / first, run.peak_bytes >> 20
        print(
            f"| {name} | {runs.spread(run.seconds)} | {ratio:.2f} | {length:.1f} | {trained:.0%} | {peak:,} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["learn", "speed"])
    parser.add_argument("--learning-rate", type=float, help="for learn, in place of the default")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--prompts", type=int, default=8, help="in a step of speed")
    parser.add_argument("--cpu-time", action="store_true", help="for speed, with OMP_NUM_THREADS=1")
    names = ["ours", "every-group", *PEERS]
    parser.add_argument("--peers", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.which == "learn":
            learn(Path(scratch), arguments.steps or 40, arguments.learning_rate)
        else:
            speed(Path(scratch), arguments.steps or 5, arguments.prompts, arguments.cpu_time, arguments.peers)


if __name__ == "__main__":
    main()
