"""One rank that `supervisor` has started. The first tells of the job; any may tell of an error."""

import logging
import socket
import sys
import threading

from loraworks.channel import Parent
from loraworks.engine.reporting import Stopped
from loraworks.process_tree import die_with_parent
from loraworks.ranks.place import place_under_torchrun
from loraworks.spec import Spec
from loraworks.work import perform


class _ToParent(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__(logging.INFO)
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send("log", name=record.name, level=record.levelno, message=record.getMessage())


def main() -> None:
    die_with_parent()
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(sys.argv[1])
    except OSError:  # the job has ended already
        return
    # Being dismissed is no failure, so that the only one which torchrun sees is the real one.
    parent = Parent(line.makefile("rb"), line.makefile("wb"), status_when_left=0)
    first, logger = place_under_torchrun().rank == 0, logging.getLogger("loraworks")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ToParent(parent) if first else logging.NullHandler())
    try:
        spec = Spec.parse(parent.request["spec"])
        result = perform(spec, parent.request, parent.report if first else parent.verdict)
        if first:
            parent.send("result", result=result)
    except Stopped as stop:
        if first:
            parent.send("stopped", verdict=stop.verdict)
    except Exception as error:
        parent.send_error(error)
    threading.Event().wait()


if __name__ == "__main__":
    main()
