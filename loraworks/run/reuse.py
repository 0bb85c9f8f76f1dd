"""What the trials of one sweep share when they run one after another in a process."""

from dataclasses import dataclass, field
from functools import lru_cache

from loraworks.engine.loop import Baseline
from loraworks.formats.plan import Plan
from loraworks.models.kept_base import KeptBase
from loraworks.spec import Spec

# These change only the size of an update, and so neither a plan nor the untrained model.
_NOT_IN_A_PLAN = set(
    "name priority learning_rate heads_learning_rate modules_learning_rate lora_plus_ratio alpha "
    "lr_scheduler warmup_steps warmup_ratio weight_decay betas epsilon max_grad_norm".split()
)


@dataclass(frozen=True)
class Reusable:
    base: KeptBase = field(default_factory=KeptBase)
    plans: dict[str, Plan] = field(default_factory=dict)  # by `plan_key`
    baselines: dict[str, Baseline] = field(default_factory=dict)  # likewise


@lru_cache(maxsize=1)
def reusable_in(sweep: str) -> Reusable:
    """Return what this process keeps for the sweep with this id. Another sweep's is dropped."""
    return Reusable()


def plan_key(spec: Spec, data: str, conditions: list[object]) -> str:
    """Return a string that is equal for the trials of a sweep that would measure the same plan."""
    return f"{spec.model_dump_json(exclude=_NOT_IN_A_PLAN)} {data} {conditions}"
