"""The names in a run's output folder, and writing to it so that a crash leaves nothing half done."""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

ADAPTER = "adapter"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CARD = "README.md"
CHECKPOINTS = "checkpoints"
CHECKPOINT_STATE = "state.json"
CHECKPOINT_WEIGHTS = "weights"  # a group of tensors, in a safetensors file of that name
CONTACT_SHEET = "contact_sheet.jpg"
DATA_REPORT = "data_report.json"
DESCRIPTION = "loraworks.json"
EVALUATIONS = "evaluations"
GGUF = "gguf"  # the folder of an export, among a project's artifacts
GGUF_FILE = "model.gguf"
GRADED_ANSWERS = "graded_answers.jsonl"
HEADS = "heads.safetensors"
LOG = "train.log"
MERGED = "merged"
METRICS = "metrics.jsonl"
MODEL = "model"
MODELFILE = "Modelfile"
MODULE_WEIGHTS = "model.safetensors"  # the result of `train_module`
PLAN = "plan.json"
PREDICTIONS = "predictions"  # with the suffix of its format
REPORT = "report.json"
SAMPLES = "samples"
SINGLE_FILE = "lora_model.safetensors"
TENSORBOARD = "tensorboard"


class LogFormatter(logging.Formatter):
    """Formats a line of a run's log. Its time has a UTC offset, since workers may be in any zone."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(" ", "milliseconds")
        return f"{time} {record.levelname} {super().format(record)}"


def checkpoint_folder(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:06d}"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a loss that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


@contextmanager
def published(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write at, and rename it to `target` once it is complete and on disk."""
    partial = target.with_name(f".partial-{target.name}")
    remove(partial)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        if target.is_dir():
            remove(target)
        partial.replace(target)
        _sync(target.parent)
    finally:
        remove(partial)


def write_json(target: Path, value: Any) -> None:
    with published(target) as path:
        path.write_text(to_json(value, indent=2) + "\n")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
