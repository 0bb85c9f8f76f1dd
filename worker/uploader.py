"""Uploading an attempt's output to storage while it trains, and restoring an earlier attempt's."""

import logging
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.store.storage import Storage, link_or_copy
from loraworks.errors import StorageError, writing_to
from loraworks.formats import outputs
from loraworks.system.sizes import MIB
from worker.own_disk import writing_locally

log = logging.getLogger(__name__)

_HISTORY = (outputs.LOG, outputs.METRICS, outputs.GRADED_ANSWERS)
_STORED_LAST = outputs.CHECKPOINT_STATE  # stored last, so a checkpoint that has it is whole


def restore(storage: Storage, location: str, folder: Path) -> None:
    """Start `folder` with an earlier attempt's checkpoints, samples, metrics, graded answers and log."""
    names = storage.sizes(location)
    for name in names:
        checkpoint = name.rpartition("/")[0]
        complete = (
            checkpoint.startswith(f"{outputs.CHECKPOINTS}/step-") and f"{checkpoint}/{_STORED_LAST}" in names
        )
        if complete or name.startswith(f"{outputs.SAMPLES}/"):
            with suppress(FileNotFoundError):  # a stale worker may be pruning it; it is checked before use
                storage.get(f"{location}/{name}", folder / name)
    for name in filter(names.__contains__, _HISTORY):
        with writing_to(folder), (folder / name).open("wb") as file:
            file.writelines(storage.read_chunks(f"{location}/{name}"))


def _is_appended_to(name: str) -> bool:
    return name in _HISTORY or name.startswith(f"{outputs.TENSORBOARD}/")


class OutputUploader:
    """Keeps storage in sync with the output folder, on a thread, so that training never waits for it."""

    def __init__(self, storage: Storage, folder: Path, location: str, log_fields: dict[str, Any]) -> None:
        self._storage, self._folder, self._location, self._log_fields = storage, folder, location, log_fields
        self._snapshot = folder.with_name("snapshot")
        self._stored: dict[str, tuple[int, ...]] = {}
        self._wake, self._closed = threading.Event(), False
        self._appended_synced_at = self._flushed_at = 0.0
        self.synced_at = 0.0  # storage has all that the folder held at this time
        self.stored_bytes = 0
        self.error: StorageError | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def flush(self) -> float:
        """Start a sync now. It has finished when `synced_at` has passed the time that this returns."""
        self._flushed_at = time.monotonic()
        self._wake.set()
        return self._flushed_at

    def close(self, seconds: float) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                with suppress(FileNotFoundError):  # the trainer pruned a checkpoint meanwhile
                    self._sync()
                self.error = None
            except StorageError as error:
                if not self.error:
                    log.warning("%s", error, exc_info=error, extra=self._log_fields)
                self.error = error
            self._wake.wait(1 if self.error else 0.25)

    def _sync(self) -> None:
        started, found = time.monotonic(), self._files()
        changed = [name for name in found if found[name] != self._stored.get(name)]
        # A file that grows is sent whole each time, so the larger it is the less often.
        interval = 1 + sum(found[name][0] for name in found if _is_appended_to(name)) / MIB
        if (
            all(map(_is_appended_to, changed))
            and self.synced_at > self._flushed_at
            and started < self._appended_synced_at + interval
        ):
            return
        outputs.remove(self._snapshot)
        with writing_locally(self._snapshot):
            for name in changed:
                self._add_to_snapshot(name)
        if self._files().keys() != found.keys():
            return
        for name in sorted(changed, key=lambda name: name.endswith(_STORED_LAST)):
            if self._closed:
                return
            self._storage.put(self._snapshot / name, f"{self._location}/{name}")
            self._stored[name] = found[name]
        self._remove_stored(self._stored.keys() - found.keys())
        self.stored_bytes = sum(size for size, *_ in found.values())
        self.synced_at = self._appended_synced_at = started

    def _add_to_snapshot(self, name: str) -> None:
        """Link a file into the snapshot, so that the trainer can prune a checkpoint that is uploading."""
        if _is_appended_to(name) and not self._storage.folder:
            (self._snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder / name, self._snapshot / name)
        else:
            link_or_copy(self._folder / name, self._snapshot / name)

    def _remove_stored(self, names: set[str]) -> None:
        checkpoints = {name.rpartition("/")[0] for name in names if name.endswith(f"/{_STORED_LAST}")}
        for checkpoint in checkpoints:
            self._storage.remove(f"{self._location}/{checkpoint}/{_STORED_LAST}")
            self._storage.remove(f"{self._location}/{checkpoint}")
        for name in names:
            if name.rpartition("/")[0] not in checkpoints:
                self._storage.remove(f"{self._location}/{name}")
            del self._stored[name]

    def _files(self) -> dict[str, tuple[int, ...]]:
        """Return each file's size, modification time and inode.

        Hidden files are unfinished, and are skipped.
        """
        found: dict[str, tuple[int, ...]] = {}
        for parent, folders, files in os.walk(self._folder):
            folders[:] = [folder for folder in folders if not folder.startswith(".")]
            for path in (Path(parent, file) for file in files if not file.startswith(".")):
                info = path.stat()
                found[path.relative_to(self._folder).as_posix()] = info.st_size, info.st_mtime_ns, info.st_ino
        return found
