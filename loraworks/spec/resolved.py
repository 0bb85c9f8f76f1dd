"""The spec that a run trains with, in which the data and the device have replaced each `auto`."""

from typing import Any, Literal

from loraworks.spec.job import Spec


class ResolvedSpec(Spec):
    """A spec whose schedule, device and precision are concrete values. The report stores it.

    `micro_batch_tokens` and `use_gradient_checkpointing` may still be `auto`, since the plan decides those.
    """

    batch_size: int
    num_epochs: float
    learning_rate: float
    warmup_ratio: float
    eval_steps: int
    device: Literal["cuda", "mps", "cpu"]
    mixed_precision: Literal["bf16", "fp16", "no"]

    @classmethod
    def of(cls, spec: Spec, *, eval_steps: int, device: str, mixed_precision: str) -> "ResolvedSpec":
        """Complete a task builder's spec, whose schedule is concrete already."""
        # It is not validated again, because a resolved value may conflict with a rule for requests.
        values: dict[str, Any] = dict(spec) | {
            "batch_tokens": None,
            "eval_steps": eval_steps,
            "device": device,
            "mixed_precision": mixed_precision,
        }
        return cls.model_construct(**values)
