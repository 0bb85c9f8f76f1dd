"""How near plans come to a run's true peak of memory, and the tuner's split to the fastest.

python -m benchmarks.plans DATA [peaks] [splits]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import runs
from benchmarks.workloads import workloads

ROUNDS = 3
DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
# Model, work, the length of a block, precision, checkpointing.
MIXES = [
    (DISTILGPT2, "gsm8k", None, "bf16", False),
    (DISTILGPT2, "wikitext", 128, "no", False),
    (DISTILGPT2, "wikitext", 1024, "no", True),
    (GPT2, "gsm8k", None, "bf16", True),
    (GPT2, "wikitext", 256, "no", False),
    (GPT2, "wikitext", 1024, "bf16", False),
    (runs.MODEL, "gsm8k", None, "bf16", False),
    (runs.MODEL, "gsm8k", None, "bf16", True),
    (runs.MODEL, "banking77", None, "bf16", False),
    (runs.MODEL, "wikitext", 256, "no", False),
    (runs.MODEL, "wikitext", 512, "no", True),
    (runs.MODEL, "wikitext", 2048, "bf16", False),
]


def peaks(jobs: dict[str, dict[str, Any]]) -> None:
    print("| model | work | precision | checkpointing | true peak, MiB | measured plan | estimate |")
    print("|---|---|---|---|---|---|---|")
    for model, work, block, precision, checkpointing in MIXES:
        spec = jobs[work] | {
            "base_model": model,
            "max_steps": 3,
            "device": "cpu",
            "mixed_precision": precision,
        }
        spec |= {"use_gradient_checkpointing": checkpointing} | (
            {"block_size": block, "batch_size": 1} if block else {}
        )
        plans = runs.plan(spec), runs.plan(spec, "--device-memory", "8GiB")
        true = runs.ours(spec).peak_bytes
        errors = " | ".join(f"{plan['peak_memory_bytes'] / true - 1:+.0%}" for plan in plans)
        what = f"{model.partition('/')[2]} | {work} {block or ''} | {precision.replace('no', 'fp32')}"
        print(f"| {what} | {'on' if checkpointing else 'off'} | {true >> 20:,} | {errors} |", flush=True)


def splits(jobs: dict[str, dict[str, Any]]) -> None:
    """Runs of the very same passes can differ by a quarter, so each step counts at its best of the rounds."""
    spec, sizes = jobs["gsm8k"] | {"max_steps": 6}, ("auto", 1, 512, 1024, 4096)
    rounds = [[runs.ours(spec | {"micro_batch_tokens": size}) for size in sizes] for _ in range(ROUNDS)]
    results = {}
    for size, repeats in zip(sizes, zip(*rounds, strict=True), strict=True):
        best = [min(times) for times in zip(*(run.seconds for run in repeats), strict=True)]
        results[f"micro_batch_tokens={size}"] = replace(repeats[0], seconds=best)
    runs.print_table(results)
    totals = [sum(run.seconds) for run in results.values()]
    chosen = results["micro_batch_tokens=auto"].report["plan"]["micro_batch_tokens"]
    print(f"auto chose {chosen}, and takes {totals[0] / min(totals):.2f} times as long as the fastest.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with gsm8k/, banking77/ and wikitext-2/")
    parser.add_argument("which", nargs="*")
    arguments, parts = parser.parse_args(), {"peaks": peaks, "splits": splits}
    for name in arguments.which or parts:
        parts[name](workloads(arguments.data))


if __name__ == "__main__":
    main()
