"""A tracker's process. A line on stdin says how the run ended. At the end of file, the trainer is dead."""

import json
import os
import re
import resource
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

from loraworks.errors import first_line
from loraworks.trackers.feed import Feed

_SECRET_NAME = re.compile("KEY|TOKEN|PASSWORD|SECRET")
# Left alone, these libraries report on their use to their makers, even when they write locally.
_QUIET = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_PASSWORD_IN_URL = re.compile(r"://[^:/\s]*:(\S+)@")


def _listen(feed: Feed) -> None:
    while line := os.read(0, 100):
        feed.completed.set_result(line.strip() == b"completed")
    os.killpg(0, signal.SIGKILL)  # the group is this process and the tracker's own helpers


def _without_secrets(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    passwords = [found for value in os.environ.values() for found in _PASSWORD_IN_URL.findall(value)]
    for secret in sorted({*secrets, *passwords, *map(unquote, passwords)}, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def main() -> None:
    name, asked, answer = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals a whole service; the trainer ends this
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))  # a cap that was measured for the trainer
    os.environ.update(_QUIET | dict(os.environ))
    with os.fdopen(asked) as file:
        request = json.load(file)
    feed = Feed(request["id"], Path(request["output"]), request["settings"])
    threading.Thread(target=_listen, args=[feed], daemon=True).start()
    try:
        import_module(f"loraworks.trackers.{name}").send(feed)
    except Exception as error:
        cause = first_line(Exception(_without_secrets(str(error))))
        os.write(answer, f"{type(error).__name__}: {cause}".encode(errors="replace"))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
