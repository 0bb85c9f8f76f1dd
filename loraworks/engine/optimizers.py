"""AdamW, its schedule, and its state as plain tensors and numbers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from loraworks.errors import SpecError
from loraworks.models.bitsandbytes_import import import_bitsandbytes
from loraworks.spec import ResolvedSpec

Parameters = Mapping[str, torch.nn.Parameter]


def build_optimizer(
    spec: ResolvedSpec, parameters: Parameters, rate_multiplier: Callable[[str], float] = lambda name: 1
) -> torch.optim.Optimizer:
    """Build AdamW. Each group's `rate_multiplier` is its learning rate as a multiple of the schedule's."""
    alike: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in parameters.items():
        # Norms and biases are the parameters with one dimension.
        alike.setdefault((spec.weight_decay * (parameter.ndim > 1), rate_multiplier(name)), []).append(
            parameter
        )
    groups = [
        {"params": group, "weight_decay": decay, "rate_multiplier": multiplier}
        for (decay, multiplier), group in alike.items()
    ]
    settings: dict[str, Any] = {"lr": spec.learning_rate, "betas": spec.betas, "eps": spec.epsilon}
    if not spec.use_8bit_optimizer:
        return torch.optim.AdamW(groups, fused=True, **settings)
    if next(iter(parameters.values())).device.type == "mps":
        raise SpecError(
            "use_8bit_optimizer needs a CUDA device or the CPU, not MPS. Turn it off.", "use_8bit_optimizer"
        )
    if not import_bitsandbytes():
        raise SpecError("use_8bit_optimizer needs bitsandbytes. Install it.", "use_8bit_optimizer")
    from loraworks.engine.adamw_8bit import NonBlockingAdamW8bit

    return NonBlockingAdamW8bit(groups, **settings)


def learning_rate(spec: ResolvedSpec, step: int, total_steps: int) -> float:
    """Return the learning rate of a step, counted from 1, as transformers' schedulers would."""
    done, warmup = step - 1, spec.warmup_length(total_steps)
    if done < warmup:
        return spec.learning_rate * done / warmup
    share = (done - warmup) / max(1, total_steps - warmup)
    factor = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
    return spec.learning_rate * factor[spec.lr_scheduler]


def optimizer_state(optimizer: torch.optim.Optimizer, parameters: Parameters) -> dict[str, torch.Tensor]:
    """Keyed as `<parameter>/<entry>`; an entry that is a whole number ends in `#`."""
    tensors, seen = {}, set()
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor):
                # bitsandbytes shares its code books between parameters, which safetensors refuses.
                tensors[f"{name}/{key}"] = value.clone() if value.data_ptr() in seen else value
                seen.add(value.data_ptr())
            else:
                tensors[f"{name}/{key}#"] = torch.tensor(value)
    return tensors


def restore_optimizer(
    optimizer: torch.optim.Optimizer, parameters: Parameters, tensors: Mapping[str, torch.Tensor]
) -> None:
    for path, tensor in tensors.items():
        name, key = path.rsplit("/", 1)
        parameter = parameters[name]
        value: torch.Tensor | float
        if key.endswith("#"):
            value = tensor.item()
        elif key in ("exp_avg", "exp_avg_sq"):
            # Checkpoints are contiguous, but fused AdamW needs its moments in the parameter's own layout.
            value = torch.empty_like(parameter).copy_(tensor)
        else:  # This includes fused AdamW's step count, which it reads on the device.
            value = tensor.to(parameter.device, copy=True)
        optimizer.state[parameter][key.removesuffix("#")] = value
