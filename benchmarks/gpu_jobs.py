"""The jobs that the GPU benchmarks measure, and the options that their scripts share."""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.random_llama import SIZES, WORDS, model_folder

Rows = list[dict[str, list[int]]]
WARM_UP_STEPS = 3  # every trainer compiles kernels and grows its allocator's pool in these


@dataclass(frozen=True)
class Workload:
    """Examples of random tokens, with the lengths of the CPU benchmark's real ones."""

    batch_size: int
    shared_tokens: int
    own_tokens: tuple[int, int]  # the least and the most
    trained_share: float  # of an example's own tokens

    def examples(self, steps: int, size: str) -> Rows:
        rng, tokens = random.Random(0), range(len(WORDS), SIZES[size]["vocab_size"])
        prefix, rows = rng.choices(tokens, k=self.shared_tokens), []
        for _ in range(steps * self.batch_size):
            ids = prefix + rng.choices(tokens, k=(own := rng.randint(*self.own_tokens)))
            start = len(ids) - int(own * self.trained_share)
            rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
        return rows


WORKLOADS = {
    "chat": Workload(8, 24, (90, 260), 0.6),
    "long-blocks": Workload(2, 0, (2048, 2048), 1),
    "shared-prompt": Workload(8, 560, (15, 35), 0.3),
}
# This is for the tiny model. It is short enough for Triton's interpreter, which runs Liger on a CPU.
REHEARSAL = {"rehearsal": Workload(2, 3, (3, 6), 0.6)}


def workloads_for(size: str, names: list[str] | None) -> dict[str, Workload]:
    if names:
        return {name: WORKLOADS[name] for name in names}
    return REHEARSAL if size == "tiny" else WORKLOADS


def argument_parser(description: str | None, default_sizes: list[str]) -> argparse.ArgumentParser:
    def size(name: str) -> str:
        if name not in SIZES:
            raise argparse.ArgumentTypeError(f"The sizes are {', '.join(SIZES)}.")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=size, default=default_sizes, help=", ".join(SIZES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random models between runs")
    parser.add_argument("--json", type=Path, help="a file for the results, which is written after each run")
    parser.add_argument(
        "--settings", type=json.loads, default={}, help="more settings for loraworks, as a JSON object"
    )
    return parser


def job_spec(
    arguments: argparse.Namespace, scratch: Path, size: str, rows: Rows, batch_size: int, steps: int
) -> dict[str, Any]:
    """Write the model and the examples, and return a job that goes through the examples in order."""
    (dataset := scratch / "examples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "base_model": str(model_folder(arguments.models or scratch, size, arguments.device)),
        "dataset_path": str(dataset),
        "device": arguments.device,
        # Triton's interpreter has no bf16.
        "mixed_precision": "auto" if arguments.device == "cuda" else "no",
        "batch_size": batch_size,
        "learning_rate": 2e-4,  # as the peers have
        "max_steps": steps,
        "shuffle": False,
        "eval_fraction": 0,
    }


def describe_fast_path(report: dict[str, Any]) -> str:
    """Say in one line which attention and kernels ran, and what fell back."""
    fast_path = report["fast_path"]
    if not fast_path["used"]:
        return f"The fast path was not used. {fast_path['reason']}"
    kernels = ", ".join(f"{operation}: {source}" for operation, source in fast_path["kernels"].items())
    return " ".join([f"Attention: {fast_path['attention']}. Kernels: {kernels}.", *fast_path["fallbacks"]])


class Results:
    """A script's results, which are saved as they come so that a time-out loses none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._content: dict[str, list[Any]] = {"summary_lines": [], "runs": []}

    def add(self, run: dict[str, Any], *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        self._content["runs"].append(run)
        self._content["summary_lines"] += lines
        if self._path:
            self._path.write_text(json.dumps(self._content))
