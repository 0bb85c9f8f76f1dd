"""A loraworks job whose steps are timed in CPU time, for a machine that has other work.

python benchmarks/in_cpu_time.py JOB.json OUTPUT
"""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import loraworks

if __name__ == "__main__":
    with mock.patch.object(time, "perf_counter", time.process_time):
        loraworks.train(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
