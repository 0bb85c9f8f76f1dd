"""`python -P -m worker`. With `--embedded`, it shuts down when its stdin closes, as when the API dies."""

import logging
import os
import signal
import sys
import threading

from app.settings import load_settings
from loraworks.outputs import LOG_FORMAT
from worker.claiming import work


def main() -> None:
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())

    def stop_with_parent() -> None:
        while os.read(0, 1024):
            pass
        stopping.set()

    if "--embedded" in sys.argv:
        threading.Thread(target=stop_with_parent, daemon=True).start()
    work(load_settings(), stopping)


if __name__ == "__main__":
    main()
