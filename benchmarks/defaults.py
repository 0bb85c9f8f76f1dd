"""The held-out loss of the default schedule, beside a sweep of learning rates and the first release's.

    python -m benchmarks.defaults DATA [TASK ...] [--results FILE]

The sweep keeps the other defaults. It halves and doubles the learning rate until the best one has a worse
one on each side. Runs are added to the results file, and none is repeated. Exits with 1 if a
default is over 3% above its sweep's best, or above the first release's.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from benchmarks.runs import MODEL
from loraworks import Spec
from loraworks.data.sampling.order import resolve_batch_size
from loraworks.distributed.group import SINGLE_PROCESS
from loraworks.engine.optimizers import learning_rate
from loraworks.engine.step import StepRunner
from loraworks.formats.plan import Plan
from loraworks.ipc.progress import ProgressReporter
from loraworks.run.load import LoadedRun, load, open_device
from loraworks.run.prepare import prepare
from loraworks.spec.job import FIRST_RELEASE_SCHEDULE
from loraworks.tasks.registry import task_builder

Row = dict[str, Any]
MAX_EXCESS = 0.03
PLAN = Plan(
    micro_batch_tokens=2048, checkpointed_layers=0, peak_memory_bytes=0, expected_seconds=0, reason=""
)
GPT2, T5, FLAN = "distilbert/distilgpt2", "google-t5/t5-small", "google/flan-t5-small"


def read_rows(data: Path, name: str) -> list[Row]:
    def lines(path: str) -> list[str]:
        return (data / path).read_text(encoding="utf-8").splitlines()

    if name == "gsm8k":
        return [json.loads(line) for line in lines("gsm8k/train.jsonl")]
    if name == "drone":  # without the tools' schemas, which are most of each row
        chats = [json.loads(line)["messages"] for line in lines("openai-cookbook/drone_training.jsonl")]
        calls = [(chat[1]["content"], chat[2]["tool_calls"][0]["function"]) for chat in chats]
        return [
            {"prompt": asked, "completion": "{name}({arguments})".format_map(call)} for asked, call in calls
        ]
    if name == "wikitext":
        return [{"text": line.strip()} for line in lines("wikitext-2/valid.txt") if 200 < len(line) < 700]
    if name == "banking77":
        rows = csv.DictReader(lines("banking77/train.csv"))
        return [{"prompt": row["text"], "completion": row["category"].replace("_", " ")} for row in rows]
    pairs = json.loads((data / "preferences/instruction-data-with-preference.json").read_bytes())
    prompts = [f"{pair['instruction']}\n{pair['input']}".strip() for pair in pairs]
    if name == "labelled":  # one answer to each prompt, which is the chosen one and the rejected one in turn
        return [
            {"prompt": prompt, "completion": pair["chosen" if good else "rejected"], "label": good}
            for prompt, pair, good in zip(prompts, pairs, cycle((True, False)))
        ]
    answers = {
        "instructions": {"completion": "output"},
        "chosen": {"completion": "chosen"},
        "preferences": {"chosen": "chosen", "rejected": "rejected"},
    }[name]
    return [
        {"prompt": prompt} | {k: pair[v] for k, v in answers.items()}
        for prompt, pair in zip(prompts, pairs, strict=True)
    ]


@dataclass(frozen=True)
class Task:
    dataset: str
    model: str
    rows: int
    held_out: int
    settings: dict[str, Any] = field(default_factory=dict)

    def job(self, data: Path, folder: Path) -> dict[str, Any]:
        """Write a random sample of the dataset, and return the job that trains on it."""
        rows = read_rows(data, self.dataset)
        sample = random.Random(self.rows).sample(rows, self.rows + self.held_out)
        files = {"dataset_path": sample[: self.rows], "eval_dataset_path": sample[self.rows :]}
        for name, part in files.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        paths = {name: str(folder / f"{name}.jsonl") for name in files}
        return {"base_model": self.model} | paths | self.settings


# The next-token loss has too small a weight to matter. It adds the perplexity of the chosen answers.
DPO = {"next_token_weight": 1e-9}
# The rules were chosen on these.
TUNING = {
    "gsm8k-32": Task("gsm8k", T5, 32, 24),
    "wikitext-32": Task("wikitext", MODEL, 32, 16),
    "gsm8k-48": Task("gsm8k", MODEL, 48, 16),
    "wikitext-48": Task("wikitext", GPT2, 48, 16),
    "preferences-64": Task("preferences", GPT2, 64, 64, DPO),
    "orpo-64": Task("preferences", GPT2, 64, 64, {"objective": "orpo"}),
    "simpo-64": Task("preferences", GPT2, 64, 64, {"objective": "simpo"}),
    "kto-96": Task("labelled", GPT2, 96, 64),
    "dpo-512": Task("preferences", GPT2, 512, 64),
    "dpo-512-next-token": Task("preferences", GPT2, 512, 64, {"next_token_weight": 1}),
    "simpo-512": Task("preferences", GPT2, 512, 64, {"objective": "simpo"}),
    "kto-512": Task("labelled", GPT2, 512, 64),
    "drone-72-gpt2": Task("drone", GPT2, 72, 31),
    "instructions-96": Task("instructions", FLAN, 96, 64),
    "banking77-300": Task("banking77", GPT2, 300, 100),
}
# These played no part in that. Each dataset has another model or ten times the rows.
CHECKS = {
    "gsm8k-36": Task("gsm8k", "openai-community/gpt2", 36, 24),
    "drone-72": Task("drone", MODEL, 72, 31),
    "chosen-1000": Task("chosen", FLAN, 1000, 100),
}
TASKS = TUNING | CHECKS


class Trainer:
    """Trains one job with several schedules. Start-up is most of so small a run, so it happens once."""

    def __init__(self, name: str, job: dict[str, Any], results: Path, stack: ExitStack) -> None:
        self._name, self._results, self._stack = name, results, stack
        builder = partial(task_builder, uploads={})
        self.prepared = prepare(Spec.parse(job), builder, SINGLE_PROCESS, ProgressReporter())

    @cached_property
    def _loaded(self) -> tuple[LoadedRun, dict[str, torch.Tensor]]:
        """The model, and the initial values of what is trained."""
        run = load(self.prepared, self._stack.enter_context(open_device(self.prepared)), ProgressReporter())
        sum_over = partial(
            StepRunner(run.spec, run.task, run.meter, run.ranks, PLAN).sum_over, check_stop=go_on
        )
        run.task.loss.precompute(lambda: range(len(run.builder.data.lengths)), sum_over, {})
        return run, {name: each.detach().clone() for name, each in run.task.parameters.items()}

    def _train(self, schedule: dict[str, Any] | None) -> dict[str, float]:
        run, initial = self._loaded
        with torch.no_grad():
            for name, parameter in run.task.parameters.items():
                parameter.copy_(initial[name])
        spec = run.spec.model_copy(update=schedule)
        order, runner = run.builder.data.order(spec), StepRunner(spec, run.task, run.meter, run.ranks, PLAN)
        steps = order.total_steps if schedule else 0
        candidates = []
        for step in range(1, steps + 1):
            runner.step(order.examples(step).tolist(), step, learning_rate(spec, step, steps), go_on)
            if spec.load_best_model_at_end and step % spec.eval_steps == 0 and step < steps:
                candidates.append(runner.evaluate(run.builder.held_out, go_on))
        candidates.append(runner.evaluate(run.builder.held_out, go_on))
        metrics = min(candidates, key=lambda each: each["loss"])
        return {name: value for name, value in metrics.items() if isinstance(value, float)}

    def held_out(self, schedule: dict[str, Any] | None) -> dict[str, float]:
        """Return the metrics of the step that this schedule exports, or with None, those before training."""
        lines = self._results.read_text().splitlines() if self._results.exists() else []
        for run in map(json.loads, lines):
            if (run["task"], run["schedule"]) == (self._name, schedule):
                return run["held_out"]
        run = {"task": self._name, "schedule": schedule, "held_out": self._train(schedule)}
        with self._results.open("a") as file:
            print(json.dumps(run), file=file)
        return run["held_out"]


def go_on() -> None:
    """Stand in for the check of whether a user has stopped the job."""


def compare(name: str, trainer: Trainer) -> bool:
    """Print the task's row of the table, and say whether the default meets both targets."""
    run = trainer.prepared
    batch_size = resolve_batch_size(run.requested, run.builder.training_examples)
    first_release = FIRST_RELEASE_SCHEDULE | {"batch_size": batch_size, "load_best_model_at_end": False}
    default = {setting: getattr(run.spec, setting) for setting in first_release}
    best = rate = default["learning_rate"]
    losses: dict[float, float] = {}
    while untried := [each for each in (best, best / 2, best * 2) if each not in losses]:
        losses |= {each: trainer.held_out(default | {"learning_rate": each})["loss"] for each in untried}
        best = min(losses, key=losses.__getitem__)
    before, released = (trainer.held_out(each)["loss"] for each in (None, first_release))
    excess = losses[rate] / losses[best] - 1
    cells = [name, f"{before:.4g}", f"{losses[rate]:.4g} at {rate:g}"]
    cells += [f"{losses[best]:.4g} at {best:g}", f"{excess:.1%}", f"{released:.4g}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return excess <= MAX_EXCESS and losses[rate] <= released


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with the public datasets that `read_rows` names")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--results", type=Path, default=Path("runs/defaults.jsonl"))
    asked = parser.parse_args()
    asked.results.parent.mkdir(parents=True, exist_ok=True)
    print("| task | before training | default | best of the sweep | default above best | first release |")
    print("|---|---|---|---|---|---|")
    met = []
    for name in asked.tasks or TASKS:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            job = TASKS[name].job(asked.data, Path(folder))
            met.append(compare(name, Trainer(name, job, asked.results, stack)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
