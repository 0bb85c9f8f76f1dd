"""The jobs that are measured. `data` is a folder with gsm8k/, banking77/ and wikitext-2/ in it."""

import json
from pathlib import Path
from typing import Any

from benchmarks.runs import MODEL


def workloads(data: Path) -> dict[str, dict[str, Any]]:
    """In file order and with no held-out split, and at the peers' learning rate, so that losses agree."""
    labels = ", ".join(json.loads((data / "banking77/categories.json").read_text()))
    jobs: dict[str, dict[str, Any]] = {
        "gsm8k": {"dataset_path": "gsm8k/train.jsonl", "batch_size": 8, "max_steps": 8},
        "banking77": {
            "dataset_path": "banking77/train.csv",
            "system_prompt": f"Classify the customer's message as one of: {labels}.",
            "batch_size": 8,
            "max_steps": 4,
        },
        "wikitext": {
            "dataset_path": "wikitext-2/valid.txt",
            "block_size": 2048,
            "batch_size": 2,
            "max_steps": 4,
        },
    }
    common = {"base_model": MODEL, "shuffle": False, "eval_fraction": 0, "learning_rate": 2e-4}
    return {
        name: common | job | {"dataset_path": str(data.absolute() / job["dataset_path"])}
        for name, job in jobs.items()
    }
