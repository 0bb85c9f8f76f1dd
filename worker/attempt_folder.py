"""Each attempt writes to a folder of its own, so that a stale one can spoil nothing."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from loraworks import outputs


def carry_over(earlier: Path | None, folder: Path) -> None:
    """Start `folder` with an earlier attempt's checkpoints, metrics and log."""
    (folder / outputs.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    if earlier is None:
        return
    for checkpoint in (earlier / outputs.CHECKPOINTS).glob("step-*"):
        copy = folder / outputs.CHECKPOINTS / checkpoint.name
        copy.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # a stale trainer may be pruning it; the copy is checked before use
            for file in checkpoint.iterdir():
                _link(file, copy / file.name)
    for name in (outputs.LOG, outputs.METRICS):
        with suppress(FileNotFoundError):
            shutil.copyfile(earlier / name, folder / name)


def _link(source: Path, target: Path) -> None:
    """A checkpoint's files never change, so they can be shared, which takes no room."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def last_log_lines(folder: Path, count: int = 8) -> str:
    try:
        with (folder / outputs.LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-count:])
    except OSError:
        return ""
