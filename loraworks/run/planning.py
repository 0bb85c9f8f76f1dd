"""Whether and how a job fits: measured here, or estimated for a device of a given size."""

from functools import partial
from typing import Any

from loraworks.data.sources import Uploads
from loraworks.engine.reporting import Reporting
from loraworks.memory.estimate import estimate
from loraworks.memory.shortfall import Shortfall
from loraworks.ranks.group import join
from loraworks.ranks.place import ranks_to_start
from loraworks.ranks.supervisor import on_ranks
from loraworks.run.recipes import outline_of, recipe_of
from loraworks.run.setup import Setup
from loraworks.spec import Spec


def run_planning(spec: Spec, uploads: Uploads, device_memory: int | None) -> dict[str, Any]:
    if device_memory:
        return estimate(spec, partial(outline_of, spec, uploads), device_memory)
    if ranks_to_start(spec):
        return on_ranks(spec, {"kind": "plan", "uploads": dict(uploads)}, lambda progress: None)

    def measure() -> dict[str, Any]:
        with setup.loaded() as loaded:
            found = loaded.measure_plan()
            return loaded.describe(found) | setup.advice(found.peak_memory_bytes, found)

    ranks = join(spec)
    with ranks.together():
        setup = Setup(spec, partial(recipe_of, uploads), Reporting(lambda progress: None), ranks)
        try:
            return setup.with_fallback(measure) | {"notes": setup.notes}
        except Shortfall as error:
            refusal = {"fits": False, "peak_memory_bytes": error.needed, "reason": error.message}
            return refusal | setup.describe() | setup.advice(error.needed, None) | {"notes": setup.notes}
