"""A folder on this machine's own disk, for an attempt or a request to work in."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loraworks.errors import writing_to
from loraworks.formats import outputs
from loraworks.system.locks import locked


@contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    """Create a temporary folder, which is locked while in use and removed afterwards."""
    root = home / "work"
    remove_abandoned_folders(home)
    with ExitStack() as stack:
        with writing_to(root):
            root.mkdir(exist_ok=True)
            with locked(root):
                folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=root))
                stack.enter_context(locked(folder))
        stack.callback(outputs.remove, folder)
        yield folder


def remove_abandoned_folders(home: Path) -> None:
    """Delete the scratch folders that killed processes have left behind. Those are not locked."""
    with suppress(OSError), locked(root := home / "work"):
        for folder in root.glob("scratch-*"):
            with suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                outputs.remove(folder)
