"""The error for a job that cannot fit, which says what it needs, what there is and what would help."""

import torch

from loraworks.devices.meters import MemoryMeter
from loraworks.errors import DoesNotFitError
from loraworks.spec import Spec
from loraworks.system.sizes import MIB, format_size


class InsufficientMemoryError(DoesNotFitError):
    needed = 0  # bytes


def insufficient_memory(
    spec: Spec, meter: MemoryMeter, needed: int, why: str, fixes: list[str], *, fp32: bool
) -> InsufficientMemoryError:
    fixes = list(fixes)
    if spec.num_devices > 1:
        copied = spec.parallelism == "ddp"
        fixes.append("set parallelism=auto, which can shard the base" if copied else "raise num_devices")
    if spec.use_gradient_checkpointing is False:
        fixes.append("set use_gradient_checkpointing=auto, which keeps far fewer activations")
    if spec.train_text_encoder:
        fixes.append("set train_text_encoder=false, which takes the text encoders out of memory")
    if not spec.fast_path and spec.size_setting() == "max_seq_length":
        fixes.append("set fast_path=true, which never holds a whole batch's logits")
    if spec.method == "full":
        fixes.append("set method=lora, which keeps gradients and optimiser state for an adapter alone")
    if fp32:
        fixes.append("set mixed_precision=bf16, which halves weights and activations")
    return _error(meter, needed, why, fixes, "base_model")


def teacher_does_not_fit(spec: Spec, meter: MemoryMeter, needed: int) -> InsufficientMemoryError:
    fixes = ["set teacher_quantization=4bit"] * (spec.teacher_quantization != "4bit")
    fixes += ["set mixed_precision=bf16"] * (spec.mixed_precision == "no")
    return _error(meter, needed, "to run its teacher, which is not sharded", fixes, "teacher_model")


def _error(
    meter: MemoryMeter, needed: int, why: str, fixes: list[str], model: str
) -> InsufficientMemoryError:
    needed = max(needed, meter.budget + MIB)
    roomy = -(-int(needed * 1.15) // (64 * MIB)) * 64
    more = f"raise memory_limit, to {roomy}MiB or more" if meter.limited else "use a device with more memory"
    fixes = [more, *fixes, f"use a smaller {model}"]
    error = InsufficientMemoryError(
        f"The job does not fit in memory. It needs about {format_size(needed)} {why}, and "
        f"{meter.describe_budget()}. To make it fit: {'; or '.join(fixes)}.",
        "memory_limit",
    )
    error.needed = needed
    error.needed_device_bytes = None if meter.limited else needed
    return error


def no_room_to_sample(
    spec: Spec, meter: MemoryMeter, needed: int, dtype: torch.dtype
) -> InsufficientMemoryError:
    why, fixes = "to sample one answer to its longest prompt", ["lower max_completion_tokens"]
    return insufficient_memory(spec, meter, needed, why, fixes, fp32=dtype == torch.float32)
