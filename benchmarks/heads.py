"""How well heads learn, through the service.

    python -m benchmarks.heads DATA [banking77] [goemotions] [--encoder MODEL] [--epochs N]

Settings are chosen on a validation split. The test file is read once, by an evaluation job on the winner.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from app.cli.demo import own_service
from loraworks import Client, Spec

CANDIDATES = [{"learning_rate": 1e-3, "rank": 16}, {"learning_rate": 2e-3, "rank": 32}]


def tested(client: Client, project: str, path: Path) -> str:
    body = {"evaluations": [{"kind": "classification", "id": client.upload(path)}]}
    job = client.request("POST", f"/projects/{project}/evaluations", json=body)
    while not job["completed_at"]:
        time.sleep(1)
        job = client.request("GET", f"/projects/{project}/jobs/{job['id']}")
    if job["status"] != "completed":
        raise SystemExit(job["error_message"])
    (found,) = job["result"]["evaluations"]
    shown = ["{value:.2%} ({low:.2%} to {high:.2%})".format(**found[side]) for side in ("result", "base")]
    return f"On {found['examples']:,} test rows: {found['measure']} {shown[0]}; commonest label {shown[1]}."


def trained(client: Client, settings: dict[str, Any]) -> tuple[str, dict[str, float]]:
    report = client.wait(project := client.start(client.create(settings)).id)
    print(
        f"{report['run_seconds']:.0f} s. Validation went from {report['held_out_before']} to "
        f"{report['held_out_after']}.",
        flush=True,
    )
    return project, report["held_out_after"]


def banking77(data: Path, options: argparse.Namespace) -> None:
    settings = {
        "base_model": options.encoder,
        "dataset_path": data / "banking77/train.csv",
        "heads": [{"name": "intent", "kind": "classification", "column": "category"}],
        "eval_fraction": 0.05,
        "batch_size": 32,
        "num_epochs": options.epochs,
        "warmup_steps": 50,
        "lr_scheduler": "linear",
        "heads_learning_rate": 0.02,
    }
    with own_service(Spec.parse(settings)) as url:
        client, scores = Client(url), {}
        for candidate in CANDIDATES:
            print(candidate, flush=True)
            project, held_out = trained(client, settings | candidate)
            scores[project] = held_out["accuracy/intent"], -held_out["loss"]
        print(tested(client, max(scores, key=scores.__getitem__), data / "banking77/test.csv"))


def goemotions(data: Path, options: argparse.Namespace) -> None:
    """It trains on the corpus's dev file, which is an eighth the size of its training file."""
    labels = (data / "goemotions/labels.txt").read_text().split()
    head = {
        "name": "emotions",
        "kind": "multi_label",
        "column": 2,
        "labels": labels,
        "pooling": "mean",
        "weight": 20,
    }
    settings = {
        "base_model": "distilbert/distilgpt2",
        "dataset_path": data / "goemotions/dev.tsv",
        "columns": {"text": 1},
        "heads": [head],
        "batch_size": 16,
        "num_epochs": 1,
        "learning_rate": 1e-3,
        "heads_learning_rate": 2e-3,
        "warmup_steps": 10,
        "lr_scheduler": "linear",
    }
    with own_service(Spec.parse(settings)) as url:
        project, _ = trained(client := Client(url), settings)
        print(tested(client, project, data / "goemotions/test.tsv"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with banking77/ and goemotions/")
    parser.add_argument("which", nargs="*")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=3)
    arguments, parts = parser.parse_args(), {"banking77": banking77, "goemotions": goemotions}
    for name in arguments.which or parts:
        parts[name](arguments.data.absolute(), arguments)


if __name__ == "__main__":
    main()
