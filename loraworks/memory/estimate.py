"""A plan from a model's configuration alone, for a device that need not be here. No weight is fetched."""

import time
from typing import Any

import numpy as np
import torch

from loraworks.data.examples import Example, sequences_of
from loraworks.data.order import Order
from loraworks.data.prepare import prepare
from loraworks.data.sources import Uploads
from loraworks.errors import ModelError
from loraworks.fast.packing import row_count
from loraworks.memory import host
from loraworks.memory.activations import Activations
from loraworks.memory.advice import suggestions
from loraworks.memory.tracing import trace
from loraworks.memory.tuner import FRAGMENTATION, HEADROOM, filled, saturating_tokens
from loraworks.models.devices import PRECISIONS, choose_precision
from loraworks.models.initial import with_initial_adapter
from loraworks.models.vocabulary import architecture, load_config, load_vocabulary
from loraworks.sizes import GIB, MIB, format_size
from loraworks.spec import Spec
from loraworks.tasks.text.settling import check_model

_GPU_FLOPS = 100e12  # in use, which is between an RTX 4090's and an A100's
_SHARE_OF_MATMUL_RATE = 0.6
_CUDA_CONTEXT_AND_LOGITS = 2 * GIB
_CPU_KERNELS = {True: 180 * MIB, False: 50 * MIB}  # their code and caches, in half precision or not
_KEPT_HEAP = 90 * MIB  # what it holds idle, unless use_gradient_checkpointing is true
_ASSUMED_LENGTH, _ASSUMED_PER_STEP = 2048, 8


def estimate(spec: Spec, uploads: Uploads, device_memory: int) -> dict[str, Any]:
    """For a CUDA device, unless the spec names another kind."""
    kind, notes = "cuda" if spec.device == "auto" else spec.device, list[str]()
    usual = "bf16" if spec.mixed_precision == "auto" else spec.mixed_precision
    precision = usual if kind == "cuda" else choose_precision(spec, torch.device(kind))
    config, dtype = load_config(spec.base_model), PRECISIONS[precision]
    spec = with_initial_adapter(spec, uploads)
    census = check_model(spec, config)
    worst, per_step, steps, mean_length = _work(spec, config, uploads, notes)
    half = dtype != torch.float32
    runtime = host.resident() + _CPU_KERNELS[half] if kind == "cpu" else _CUDA_CONTEXT_AND_LOGITS
    runtime += _KEPT_HEAP if kind == "cpu" and spec.use_gradient_checkpointing is not True else 0
    budget = min(device_memory, spec.memory_limit or device_memory)

    def traced(piece: list[Example]) -> Activations:
        return trace(spec, config, dtype, piece, spec.fast_path)

    def cost(piece: list[Example]) -> int:
        sequences = sequences_of(piece)
        if spec.fast_path and architecture(config) == "decoder":
            return row_count(sequences, not spec.dropout)
        return len(sequences) * max(len(each.ids) for each in sequences)

    alone, setting = traced(worst[:1]), spec.use_gradient_checkpointing
    modes = (
        ["none"]
        if spec.num_devices == 1
        else ["ddp", "fsdp"][: 1 + bool(census.shardable)]
        if spec.parallelism == "auto"
        else [spec.parallelism]
    )
    for parallelism in modes:
        shards = spec.num_devices if parallelism == "fsdp" else 1
        parts = census.parts(spec, dtype, shards) | {"runtime": runtime}
        # While it runs, a quantised layer is whole, and so are two sharded ones.
        unpacked = census.quantizable if spec.quantization != "none" else census.shardable * (shards > 1)
        parts["weights"] += (1 if shards == 1 else 2) * unpacked // alone.layers * dtype.itemsize
        room = (budget * HEADROOM - sum(parts.values())) / FRAGMENTATION
        checkpointed = alone.fewest_checkpointed(room) if setting == "auto" else alone.layers * setting
        if fits := sum(parts.values()) + FRAGMENTATION * alone.peak(checkpointed) <= budget:
            break

    pinned = None if spec.micro_batch_tokens == "auto" else spec.micro_batch_tokens
    wanted = pinned or saturating_tokens(kind, worst, cost, mean_length)
    most = min(wanted, cost(worst[:1]) * room / alone.peak(checkpointed))
    piece = filled(worst, cost, Example.shortened, most)
    parts["activations"] = int(
        FRAGMENTATION * (alone if len(piece) == 1 else traced(piece)).peak(checkpointed)
    )
    if not alone.traced:
        notes.append("The model cannot be traced, so activations are worked out from its sizes alone.")

    shared = cost(piece) / sum(len(example.ids) for example in piece)
    flops = (
        _flops(config, census.shardable or census.quantizable or census.total, mean_length)
        * (1.5 if spec.method == "full" else 1)
        * (1 + 0.5 * checkpointed / alone.layers)
        * shared
    )
    rate = _SHARE_OF_MATMUL_RATE * matmul_rate(dtype) if kind == "cpu" else _GPU_FLOPS * spec.num_devices
    notes.append(f"The time assumes {rate / 1e12:.3g} TFLOP/s in use.")
    peak = sum(parts.values())
    return {
        "fits": fits,
        "estimated": True,
        "reason": f"This is an estimate, from the model's configuration: {format_size(peak)} at the peak.",
        "peak_memory_bytes": peak,
        "memory_by_part": parts,
        "micro_batch_tokens": pinned if pinned and pinned <= most else cost(piece),
        "gradient_checkpointing": checkpointed > 0,
        "checkpointed_layers": checkpointed,
        "expected_seconds": steps and steps * per_step * mean_length * flops / rate,
        "suggestions": suggestions(
            spec,
            dtype,
            census,
            len(worst[0].ids),
            alone,
            int(parts["activations"] / FRAGMENTATION),
            checkpointed,
        ),
        "device": kind,
        "num_devices": spec.num_devices,
        "parallelism": parallelism,
        "mixed_precision": precision,
        "memory_budget_bytes": budget,
        "examples_per_step": per_step,
        "total_steps": steps,
        "trainable_parameters": census.trained,
        "total_parameters": census.total,
        "notes": notes,
    }


def _work(
    spec: Spec, config: Any, uploads: Uploads, notes: list[str]
) -> tuple[list[Example], int, int | None, float]:
    """A device's worst examples, the examples in a step, the steps, and an example's mean length."""
    try:
        vocabulary = load_vocabulary(spec.base_model)
    except ModelError:
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or _ASSUMED_LENGTH
        length = min(_ASSUMED_LENGTH, context) if spec.max_seq_length == "auto" else spec.max_seq_length
        notes.append(
            f"With no tokenizer the data is not read, and every example is taken to have {length} tokens."
        )
        per_step = (
            _ASSUMED_PER_STEP if spec.batch_size == "auto" else spec.batch_size
        ) * spec.gradient_accumulation_steps
        count = min(-(-per_step // spec.num_devices), 1 + 2**15 // length)
        rows = [np.full(length, number) for number in range(count)]
        return [Example(n, ids, ids) for n, ids in enumerate(rows)], per_step, spec.max_steps, length
    data = prepare(spec, vocabulary, uploads)
    order = Order.of(spec, data)
    worst = data.longest(min(256, -(-order.per_step // spec.num_devices)))
    return worst, order.per_step, order.total_steps, float(data.lengths[data.train].mean())


def _flops(config: Any, in_layers: int, length: float) -> float:
    """For a token, forward and backward. A frozen weight needs no gradient of its own."""
    text = config.get_text_config()
    attention = 7 * getattr(text, "num_hidden_layers", 1) * text.hidden_size * length
    return 4 * (in_layers + text.vocab_size * text.hidden_size) + attention


def matmul_rate(dtype: torch.dtype) -> float:
    """This CPU's floating-point operations a second, at best, on large matrices."""
    square, times = torch.rand(1024, 1024).to(dtype), list[float]()
    while len(times) < 30 and sum(times) < 1:
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(times)
