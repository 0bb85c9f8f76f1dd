"""The trainer process: one request in on stdin, events out on stdout, as `channel` describes.

The last event is `result`, `stopped` or `error`. A job on several devices runs in ranks below this
process. If one of them dies, this process dies in the same way, with no last event.
"""

import logging
import os
import signal
import sys
from typing import NoReturn

from loraworks.channel import Parent
from loraworks.engine.reporting import Stopped
from loraworks.ranks.supervisor import RankDied
from loraworks.spec import Spec
from loraworks.work import import_everything, perform


def _die(death: RankDied) -> NoReturn:
    print(death.message, file=sys.stderr, flush=True)
    if death.exit_status < 0:
        if -death.exit_status != signal.SIGKILL:
            signal.signal(-death.exit_status, signal.SIG_DFL)
        signal.raise_signal(-death.exit_status)
    os._exit(max(1, death.exit_status))


def main() -> None:
    parent = Parent.on_standard_streams()
    if parent.request["kind"] == "standby":
        import_everything()
        parent.request = parent.later_requests.get()
        os.dup2(os.open(parent.request["log"], os.O_WRONLY | os.O_APPEND), 2)
        os.dup2(2, 1)
    if parent.request["kind"] == "train":  # a run writes its own log, in the file that stderr leads to
        logging.getLogger("loraworks").addHandler(logging.NullHandler())
    try:
        result = perform(Spec.parse(parent.request["spec"]), parent.request, parent.report)
        parent.send("result", result=result)
    except Stopped as stop:
        parent.send("stopped", verdict=stop.verdict)
    except RankDied as death:
        _die(death)
    except Exception as error:
        parent.send_error(error)
    sys.stderr.flush()
    os._exit(0)  # tearing torch down takes a second, and there is nothing left to write


if __name__ == "__main__":
    main()
