"""Describing a text job for a memory estimate, without loading any weights."""

from typing import Any

import numpy as np
import torch

from loraworks.data.prepare import prepare
from loraworks.data.readers.sources import Uploads
from loraworks.data.tokens.examples import Example
from loraworks.errors import ModelError
from loraworks.fast.path import token_count
from loraworks.formats.plan import AutoSetting
from loraworks.hub.vocabulary import load_config, load_vocabulary
from loraworks.models.initial_adapter import with_initial_adapter
from loraworks.planning.estimate import Workload
from loraworks.spec import Spec
from loraworks.tasks.defaults import TextJob, text_defaults, with_defaults
from loraworks.tasks.text.prompts import cache_sizes, longest_examples, mean_length
from loraworks.tasks.text.settings import check_model
from loraworks.tasks.text.teacher import teacher_bytes
from loraworks.tasks.text.tracing import expected_parts, trace

_ASSUMED_LENGTH, _ASSUMED_PER_STEP = 2048, 8


def text_workload(spec: Spec, uploads: Uploads, dtype: torch.dtype) -> Workload:
    config = load_config(spec.base_reference)
    spec, parameter_counts, notes = check_model(with_initial_adapter(spec, uploads), config)
    spec, auto_settings, worst, per_step, steps, mean = _examples_and_steps(spec, config, uploads, notes)
    parts, per_device = expected_parts(spec, config), -(-per_step // spec.num_devices)

    return Workload(
        spec=spec,
        parameter_counts=parameter_counts,
        worst=worst,
        per_step=per_step,
        steps=steps,
        mean_length=mean,
        flops=_flops(
            config,
            parameter_counts.shardable or parameter_counts.quantizable or parameter_counts.total,
            mean,
        ),
        length=lambda example: len(example.ids),
        cost=lambda micro_batch: token_count(micro_batch, parts),
        shortened=Example.shortened,
        traced=lambda micro_batch: trace(spec, config, dtype, micro_batch, parts),
        notes=notes,
        auto_settings=auto_settings,
        traced_in_tiles=lambda micro_batch: trace(spec, config, dtype, micro_batch, parts, tiled=True),
        teacher_bytes=sum(teacher_bytes(spec, dtype, len(worst[0].ids))) if spec.teacher_model else 0,
        cache=cache_sizes(spec, config, dtype, len(worst[0].ids), per_device) if spec.grader else None,
    )


def _examples_and_steps(
    spec: Spec, config: Any, uploads: Uploads, notes: list[str]
) -> tuple[Spec, list[AutoSetting], list[Example], int, int | None, float]:
    """Return one device's longest examples, the examples per step, the steps, and the mean length.

    Before them come the spec, with the settings that the data decides, and what each `auto` became.
    """
    try:
        vocabulary = load_vocabulary(spec.base_reference)
    except ModelError:
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or _ASSUMED_LENGTH
        length = min(_ASSUMED_LENGTH, context) if spec.max_seq_length == "auto" else spec.max_seq_length
        notes.append(
            f"With no tokenizer the data is not read, and every example is taken to have {length} tokens."
        )
        assumed = max(1, spec.batch_tokens // length) if spec.batch_tokens else _ASSUMED_PER_STEP
        per_step = (
            assumed if spec.batch_size == "auto" else spec.batch_size
        ) * spec.gradient_accumulation_steps
        count = min(-(-per_step // spec.num_devices), 1 + 2**15 // length)
        rows = [np.full(length, number) for number in range(count)]
        return (
            spec,
            [],
            [Example(n, ids, ids) for n, ids in enumerate(rows)],
            per_step,
            spec.max_steps,
            length,
        )
    data = prepare(spec, vocabulary, uploads)
    spec = data.applied_to(spec)
    spec, auto_settings = with_defaults(spec, text_defaults(TextJob.of(spec, data)))
    order = data.order(spec)
    answers = spec.num_generations if data.has_prompts else 1
    worst = longest_examples(spec, data, min(256, answers * -(-order.per_step // spec.num_devices)))
    notes += data.notes
    return spec, auto_settings, worst, order.per_step, order.total_steps, mean_length(spec, data)


def _flops(config: Any, in_layers: int, length: float) -> float:
    """Count one token's FLOPs, forward and backward. A frozen weight needs no gradient of its own."""
    text = config.get_text_config()
    attention = 7 * getattr(text, "num_hidden_layers", 1) * text.hidden_size * length
    return 4 * (in_layers + text.vocab_size * text.hidden_size) + attention
