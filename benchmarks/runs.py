"""Running loraworks or a peer once, alone, in a process of its own under a memory cap."""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from loraworks.devices.selection import PRECISIONS, choose_precision
from loraworks.spec import Spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAP_BYTES = 8 * 10**9
FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "160", "LRU_CACHE_CAPACITY": "160"}
OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), **FEW_KERNELS}
LORAWORKS = [sys.executable, "-m", "app.cli"]


class Failed(Exception):
    """A trainer's process failed. The message is the end of its output."""

    def last_line(self) -> str:
        return str(self).strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Run:
    seconds: list[float]  # of each step but the first, which pays for new pages and kernels in every trainer
    losses: list[float]
    peak_bytes: int  # resident, or on a GPU reserved
    whole_seconds: float
    report: dict[str, Any]
    lines: list[dict[str, Any]]  # of its metrics.jsonl


def _wait(child: subprocess.Popen[bytes], time_limit: float | None) -> tuple[int, resource.struct_rusage]:
    """Return the child's exit code and its use of resources. It is aborted after `time_limit` seconds."""
    timer = threading.Timer(time_limit or threading.TIMEOUT_MAX, os.kill, (child.pid, signal.SIGABRT))
    timer.start()
    try:
        _, status, usage = os.wait4(child.pid, 0)
    finally:
        timer.cancel()
    return os.waitstatus_to_exitcode(status), usage


def _run(
    command: list[str], job: Mapping[str, Any], environment: Mapping[str, str], time_limit: float | None
) -> Run:
    on_gpu = job.get("device") == "cuda"

    def cap() -> None:
        _, outer_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if not on_gpu and (outer_limit == resource.RLIM_INFINITY or outer_limit > CAP_BYTES):
            resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        config, output = Path(scratch, "job.json"), Path(scratch, "output")
        config.write_text(json.dumps(job))
        command, started = (
            [*(str(config) if word == "JOB" else word for word in command), str(output)],
            time.monotonic(),
        )
        child = subprocess.Popen(
            command, stdout=log, stderr=log, preexec_fn=cap, env={**os.environ, **environment}
        )
        exit_code, usage = _wait(child, time_limit)
        if exit_code:
            log.seek(0)
            killed = f"\nSignal {-exit_code} ended it after {time.monotonic() - started:.0f} s."
            raise Failed(log.read()[-20_000:] + (killed if exit_code < 0 else ""))
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
        report = json.loads((output / "report.json").read_text())
    peak = report["peak_memory_bytes"] if on_gpu else usage.ru_maxrss * 1024
    seconds, losses = [line["seconds"] for line in lines[1:]], [line["loss"] for line in lines]
    return Run(seconds, losses, peak, time.monotonic() - started, report, lines)


def slower(run: Run, seconds: float) -> Run:
    return replace(run, seconds=[each + seconds for each in run.seconds])


def ours(spec: Mapping[str, Any], *, time_limit: float | None = None, **environment: str) -> Run:
    """With an empty home, so that the whole job's time has tokenising and compiling in it."""
    with tempfile.TemporaryDirectory() as home:
        command = [*LORAWORKS, "train", "JOB", "--output"]
        return _run(command, spec, {"LORAWORKS_HOME": home} | environment, time_limit)


def peer(job: Mapping[str, Any], *, time_limit: float | None = None, **environment: str) -> Run:
    return script("peer.py", job, time_limit=time_limit, **environment)


def script(name: str, job: Mapping[str, Any], *, time_limit: float | None = None, **environment: str) -> Run:
    return _run([sys.executable, str(Path(__file__).with_name(name)), "JOB"], job, environment, time_limit)


def peer_that_fits(
    name: str, job: Mapping[str, Any], *choices: tuple[str, dict[str, Any], dict[str, str]]
) -> dict[str, Run]:
    """With the first of `choices` that stays under the cap. Each has a label, settings and an environment."""
    for label, settings, environment in choices:
        try:
            return {name + label: peer({**job, **settings}, **environment)}
        except Failed as failure:
            if "allocate" not in str(failure):
                raise
            print(f"{name}{label} ran out of memory.", flush=True)
    return {}


def plan(spec: Mapping[str, Any], *flags: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(spec, config)
        config.flush()
        return json.loads(
            subprocess.check_output(
                [*LORAWORKS, "plan", config.name, "--json", *flags], stderr=subprocess.DEVNULL
            )
        )


def sequences(spec: Mapping[str, Any], path: str, count: int) -> list[dict[str, list[int]]]:
    """The first `count` that loraworks trains on, so that a peer has the same tokens and labels."""
    settings = [
        f"--set={name}={json.dumps(spec[name])}" for name in ("system_prompt", "block_size") if name in spec
    ]
    command = [*LORAWORKS, "data", path, "--model", spec["base_model"], "--jsonl", *settings]
    lines = subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()
    return [
        {name: row[name] for name in ("input_ids", "labels")} for row in map(json.loads, islice(lines, count))
    ]


def same_job(
    spec: Mapping[str, Any], trainer: str, rows: list[dict[str, list[int]]] | None = None
) -> dict[str, Any]:
    """For a peer, tuned for a CPU: bf16 weights if it has bf16, no checkpointing, one example at a time."""
    device = spec.get("device", "cpu")
    dtype = PRECISIONS[choose_precision(Spec.parse(spec), torch.device(device))]
    rows = rows or sequences(spec, spec["dataset_path"], spec["batch_size"] * spec["max_steps"])
    sizes = {"per_step": spec["batch_size"], "at_once": 1, "steps": spec["max_steps"]}
    where = {"base_model": spec["base_model"], "device": device, "dtype": str(dtype).removeprefix("torch.")}
    return {"trainer": trainer, "rows": rows} | sizes | where


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_table(runs: Mapping[str, Run]) -> None:
    """Each against the first, step by step."""
    base = next(iter(runs.values()))
    print("| trainer | seconds a step | times the first | peak MiB | whole job, s | largest loss gap |")
    print("|---|---|---|---|---|---|")
    for name, run in runs.items():
        ratios = [theirs / mine for theirs, mine in zip(run.seconds, base.seconds, strict=True)]
        gap = max(abs(theirs / mine - 1) for theirs, mine in zip(run.losses, base.losses, strict=True))
        figures = spread(run.seconds), spread(ratios), f"{run.peak_bytes >> 20:,}", f"{run.whole_seconds:.0f}"
        print(f"| {name} | {' | '.join(figures)} | {gap:.2%} |", flush=True)
