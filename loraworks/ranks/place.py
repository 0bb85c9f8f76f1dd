"""Where this process stands among a job's ranks, as torchrun tells it. Imports no torch."""

import os
from dataclasses import dataclass

from loraworks.errors import SpecError
from loraworks.spec import Spec

# RANK and WORLD_SIZE alone are not enough: clusters set those for processes that are no rank of ours.
TORCHRUN_MARK = "TORCHELASTIC_RUN_ID"


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the ranks on this machine


def place_under_torchrun() -> Place:
    if TORCHRUN_MARK not in os.environ:
        return Place()
    return Place(*(int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


def ranks_to_start(spec: Spec) -> bool:
    return spec.num_devices > 1 and TORCHRUN_MARK not in os.environ


def placed(spec: Spec, place: Place) -> Spec:
    """The spec with `num_devices` as the ranks that there are. Under torchrun it may be left out."""
    if "num_devices" in spec.model_fields_set and spec.num_devices != place.size:
        raise SpecError(
            f"num_devices is {spec.num_devices}, but torchrun's ranks number {place.size}. Make the two "
            "agree, or leave num_devices out.",
            "num_devices",
        )
    if spec.parallelism == "fsdp" and place.size == 1:
        raise SpecError(
            "parallelism is fsdp, which shards the base among several devices, but num_devices is 1. "
            "Raise num_devices, or set parallelism=auto.",
            "parallelism",
        )
    return spec.model_copy(update={"num_devices": place.size})
