"""A worker's shutdown, and how its 30 seconds are shared out."""

import math
import time

# Seconds after the signal by which each must be done.
TRAINER, UPLOAD, RECORD, EXIT = 18, 25, 27, 28


class Drain:
    def __init__(self) -> None:
        self._since = math.inf

    def begin(self) -> None:
        """Takes no lock, so a signal handler may call it."""
        self._since = min(self._since, time.monotonic())

    def past(self, seconds: float = 0) -> bool:
        return time.monotonic() >= self._since + seconds
