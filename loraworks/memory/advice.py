"""A job's memory by part, and the settings that would lower it, the largest saving first."""

from dataclasses import dataclass
from typing import Any

import torch

from loraworks.memory.tracing import Activations
from loraworks.sizes import MIB
from loraworks.spec import Spec

# Bytes for a weight, its block's scale included.
_QUANTIZED = {"4bit": 0.53, "8bit": 1.01}


@dataclass(frozen=True)
class Weights:
    """Counts of parameters on one device."""

    frozen: int
    in_layers: int  # of the frozen ones
    trained: int

    def parts(self, spec: Spec, dtype: torch.dtype) -> dict[str, int]:
        return {
            "weights": self.frozen * dtype.itemsize,
            "adapter": self.trained * 4,
            "gradients": self.trained * 4,
            "optimizer": self.trained * (2 if spec.use_8bit_optimizer else 8),
        }


def suggestions(
    spec: Spec,
    dtype: torch.dtype,
    weights: Weights,
    longest: int,
    alone: Activations,
    now: int,
    checkpointed: int,
) -> list[dict[str, Any]]:
    """`alone` is for the longest example by itself, and `now` is what activations take in the plan."""
    least = alone.peak(checkpointed)
    found: list[tuple[str, Any, float, str]] = [
        (
            "use_gradient_checkpointing",
            True,
            least - alone.peak(alone.layers),
            "Steps take longer.",
        ),
        ("micro_batch_tokens", longest, now - least, "Smaller passes, which may be slower."),
        ("max_seq_length", longest // 2, least / 2, "Longer examples lose their end."),
    ]
    if not spec.use_8bit_optimizer:
        found.append(("use_8bit_optimizer", True, weights.trained * 6, "The optimiser's state is rounded."))
    if dtype == torch.float32:
        saved = weights.frozen * 2 + now / 2
        found.append(("mixed_precision", "bf16", saved, "Slow on hardware that has no bf16."))
    for kind, size in _QUANTIZED.items():
        found.append(
            ("quantization", kind, weights.in_layers * (dtype.itemsize - size), "Not supported yet.")
        )
    return [
        {"setting": setting, "value": value, "saves_bytes": int(saved), "cost": cost}
        for setting, value, saved, cost in sorted(found, key=lambda entry: -entry[2])
        if saved >= MIB
    ]
