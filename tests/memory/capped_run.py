"""Trains in a process of its own. After step 2, something else in it may take memory."""

import json
import resource
import sys
from pathlib import Path

from loraworks import DoesNotFitError, Spec
from loraworks.memory.host import peak_resident
from loraworks.run import run_training

job, output, taken = json.loads(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_DATA, (6 * 10**9, 6 * 10**9))
ballast = []


def take_memory(progress):
    if taken and progress.current_step == 2 and not ballast:
        ballast.extend(b"x" * 2**20 for _ in range(taken // 2**20))


try:
    result = run_training(Spec.parse(job), output, take_memory, resume=False)
except DoesNotFitError as error:
    result = {"error": error.message}
print(json.dumps(result | {"true_peak": peak_resident()}))
