"""How many parameters a job has, and what they take on a device."""

from dataclasses import dataclass

import torch

from loraworks.spec import Spec

# Bytes for a weight, its block's scale included.
QUANTIZED = {"4bit": 0.517, "8bit": 1.01}


def optimizer_state_bytes(spec: Spec, size: int) -> int:
    """Return the bytes of AdamW's two moments for a tensor. bitsandbytes keeps small ones in fp32."""
    return size * (2 if spec.use_8bit_optimizer and size >= 4096 else 8)


@dataclass(frozen=True)
class ParameterCounts:
    frozen: int
    trained: int
    shardable: int = 0  # of the frozen ones
    quantizable: int = 0

    @classmethod
    def of(cls, model: torch.nn.Module, shardable: int = 0, quantizable: int = 0) -> "ParameterCounts":
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        return cls(frozen, trained, shardable, quantizable if frozen else 0)

    @property
    def total(self) -> int:
        return self.frozen + self.trained

    def bytes_by_part(self, spec: Spec, dtype: torch.dtype, shards: int = 1) -> dict[str, int]:
        held = self.frozen - self.shardable + self.shardable // shards
        saved = self.quantizable * (dtype.itemsize - QUANTIZED.get(spec.quantization, dtype.itemsize))
        rest = {"gradients": self.trained * 4, "optimizer": optimizer_state_bytes(spec, self.trained)}
        rest |= {"reference": self.trained * 4} if spec.kl_weight else {}
        if spec.method == "full":  # in half precision, there is a rounded copy too
            return {"weights": self.trained * (4 + dtype.itemsize % 4), **rest}
        return {"weights": int(held * dtype.itemsize - saved), "adapter": self.trained * 4, **rest}
