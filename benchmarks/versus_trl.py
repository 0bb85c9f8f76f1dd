"""A training step's time and peak memory, loraworks against TRL, on the same GSM8K examples.

    python benchmarks/versus_trl.py path/to/gsm8k/train.jsonl

Each trainer runs alone, in a process of its own under a memory cap. Needs `pip install ".[bench]"`.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

CAP_BYTES = 8 * 10**9
PER_STEP = 8


def measure(command: list[str], output: Path) -> dict[str, Any]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))

    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"LORAWORKS_HOME": str(output.parent / "home")}
        child = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=cap, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-4000:]}")
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    # The first step pays for new pages and kernels in both trainers.
    return {
        "seconds": [x["seconds"] for x in lines[1:]],
        "losses": [x["loss"] for x in lines],
        "peak": usage.ru_maxrss,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, arguments.gsm8k.open() as source:
        data = Path(scratch, "examples.jsonl")
        data.write_text("".join(islice(source, PER_STEP * arguments.steps)))
        spec = {
            "base_model": arguments.model,
            "dataset_path": str(data),
            "batch_size": PER_STEP,
            "max_steps": arguments.steps,
        }
        ours = [str(Path(sys.executable).with_name("loraworks")), "train", "CONFIG", "--output"]
        peer = [sys.executable, str(Path(__file__).with_name("trl_peer.py")), "CONFIG"]
        runs = {
            "loraworks": (ours, {"shuffle": False, "eval_fraction": 0}),
            "TRL, autocast": (peer, {"autocast": True}),
            "TRL, no autocast": (peer, {"autocast": False}),
        }
        results = {}
        for index, (name, (command, settings)) in enumerate(runs.items()):
            config, output = Path(scratch, f"{index}.json"), Path(scratch, str(index))
            config.write_text(json.dumps(spec | settings))
            results[name] = measure(
                [str(config) if word == "CONFIG" else word for word in command] + [str(output)], output
            )

    base = results["loraworks"]
    print(
        "| trainer | seconds a step: median (range) | against loraworks | peak MiB | first, "
        "last loss | largest loss gap |"
    )
    print("|---|---|---|---|---|---|")
    for name, run in results.items():
        seconds, losses = run["seconds"], run["losses"]
        ratios = [theirs / mine for theirs, mine in zip(seconds, base["seconds"], strict=True)]
        gap = max(abs(theirs / mine - 1) for theirs, mine in zip(losses, base["losses"], strict=True))
        print(
            f"| {name} | {statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f}) "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} "
            f"to {max(ratios):.2f}) | {run['peak'] // 1024:,} "
            f"| {losses[0]:.4f}, {losses[-1]:.4f} | {gap:.2%} |"
        )


if __name__ == "__main__":
    main()
