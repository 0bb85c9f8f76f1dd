"""A project that the test runs in a worker's place, so that it decides what is written, and when."""

import json
import math

import loraworks
from app.store import jobs, layout
from app.store.results import TrainingSummary
from loraworks.formats.report import RunReport
from tests.support.store import complete, offer


def line(step, **changes):
    loss = 1 + 2 * math.exp(-step / 3000) + math.sin(step * step) / 9
    usual = {
        "step": step,
        "epoch": 1,
        "loss": loss,
        "learning_rate": 1e-4 / math.sqrt(step),
        "grad_norm": loss / 3,
    }
    return usual | {"tokens": 900 + step % 97, "seconds": loss / 7, "memory_bytes": 2**30 + step} | changes


def trained(service, settings):
    """Return a completed project and its folder. Training it here saves a process."""
    folder = service.home / "projects" / (project := service.create(settings)) / "1-1"
    loraworks.train(settings, folder)
    report = RunReport.model_validate_json((folder / "report.json").read_bytes())
    summary = TrainingSummary.from_report(report, settings["base_model"])
    return complete(service, project, folder.name, result=summary.model_dump()), folder


class Run:
    """It takes the next job in the queue."""

    def __init__(self, service, store):
        self._store = store
        job, _ = store.do(jobs.claim, offer(), 3600)
        self.id, self.attempt, self.step = job.project_id, jobs.AttemptId(job.id, job.attempt), 0
        self.spec, self._name = job.spec, layout.attempt_folder(job.id, job.attempt)
        self.folder = service.home / layout.project_path(self.id, self._name)
        self.folder.mkdir(parents=True)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
        size = sum(file.stat().st_size for file in self.folder.rglob("*"))
        progress = {"phase": "training", "current_step": self.step}
        self.do(jobs.heartbeat, 3600, folder=self._name, stored_bytes=size, progress=progress)

    def steps(self, lines):
        self.step = lines[-1]["step"]
        self.write("metrics.jsonl", "".join(json.dumps(each) + "\n" for each in lines))

    def do(self, transition, *arguments, **options):
        self._store.do(transition, self.attempt, *arguments, **options)
