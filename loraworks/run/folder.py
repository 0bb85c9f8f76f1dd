"""Locking a run's output folder."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loraworks.engine.checkpoints import Checkpoints
from loraworks.errors import ConflictError, LoraworksError
from loraworks.formats import outputs

log = logging.getLogger(__name__)


@contextmanager
def locked_output(output: Path, resume: bool) -> Iterator[None]:
    """Lock the folder, make sure that no earlier run in it is lost, and send the log there."""
    output.mkdir(parents=True, exist_ok=True)
    results = (outputs.ADAPTER, outputs.MODEL, outputs.MODULE_WEIGHTS, outputs.SINGLE_FILE, outputs.REPORT)
    if not resume and (Checkpoints(output).steps() or any((output / name).exists() for name in results)):
        raise ConflictError(f"{output} already holds a run. Resume it (--resume), or choose another folder.")
    logger = logging.getLogger("loraworks")
    with (output / outputs.LOG).open("a", encoding="utf-8", errors="replace") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"Another run is writing to {output}. Wait for it, or choose another folder."
            ) from None
        handler, level = logging.StreamHandler(stream), logger.level
        handler.setFormatter(outputs.LogFormatter())
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            yield
        except LoraworksError as error:
            handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error.message,), None))
            raise
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
