"""Assembling the task that trains a language model."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from loraworks.data.prepare import PreparedData
from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.task import ParameterGroup, Task
from loraworks.evaluation.comparison import Comparison
from loraworks.export.text import export_model
from loraworks.fast.backend import backend_for
from loraworks.fast.check import choose_path, failed_parts
from loraworks.fast.parts import Part
from loraworks.fast.path import FastPath
from loraworks.formats.plan import FastPathReport, MemorySavings
from loraworks.formats.provenance import BaseModelVersion
from loraworks.formats.report import ExportedStep, TaskResult
from loraworks.grading.runner import GraderRunner
from loraworks.inference.text_model import TextModel
from loraworks.ipc.progress import ProgressReporter
from loraworks.models.adapter import notes_on_untrained_modules
from loraworks.models.base import unwrapped
from loraworks.models.description import ExportDescription
from loraworks.models.multimodal import ModelParts
from loraworks.spec import ResolvedSpec
from loraworks.tasks.text.batching import TextBatching
from loraworks.tasks.text.head_fit import fit_new_heads
from loraworks.tasks.text.loss import TextLoss
from loraworks.tasks.text.memory import TextMemory
from loraworks.tasks.text.objectives.head_loss import commonest_label_accuracy
from loraworks.tasks.text.rollouts import GroupSampler


def text_task(
    spec: ResolvedSpec,
    data: PreparedData,
    base: BaseModelVersion | None,
    model: TextModel,
    comparison: Comparison,
    grader: GraderRunner | None,
    notes: list[str],
) -> Task:
    parameters = {name: p for name, p in model.model.named_parameters() if p.requires_grad}
    parameters |= {f"heads.{name}": p for head in model.heads for name, p in head.tensors().items()}
    if one_at_a_time := _rotary_depends_on_batch(spec, data):
        notes.append(
            "The model's rotary scaling depends on a micro-batch's longest example, so each goes alone."
        )
    memory = TextMemory(spec, model)
    loss = TextLoss(spec, data, model, memory)

    def export(exported: ExportedStep, folder: Path, progress: ProgressReporter) -> TaskResult:
        memory.apply(MemorySavings())
        if grader:
            notes.extend(grader.notes())
            grader.close()
        fields: dict[str, Any] = {**vars(comparison.run(model, progress, folder))}
        notes.extend(comparison.notes_on_failures())
        for objective in loss.objectives:
            fields |= objective.report_fields()
        if baselines := commonest_label_accuracy(data, model.heads):
            fields["commonest_label_accuracy"] = baselines
        progress.update(phase="exporting")
        model.use_as_stock()
        notes.extend(notes_on_untrained_modules(model.model))
        description = ExportDescription.of(spec, data, base)
        return TaskResult(
            export_check=export_model(model, spec, data, description, exported, folder),
            perplexity_before=exported.held_out_before.get("perplexity"),
            perplexity_after=exported.held_out_after.get("perplexity"),
            writes_text=data.vocabulary.architecture != "encoder",
            **fields,
        )

    return Task(
        model=model.model,
        dtype=model.plain.dtype,
        parameters=parameters,
        group_of=partial(_parameter_group, spec),
        upgrade_checkpoint=partial(
            ModelParts.of(unwrapped(model.model)).upgraded_checkpoint, trains_towers=bool(spec.train_vision)
        ),
        batching=TextBatching(spec, data, model, one_at_a_time=one_at_a_time),
        loss=loss,
        memory=memory,
        sampler=GroupSampler(spec, data, model, grader) if grader else None,
        choose_path=partial(_choose_path, spec, data, model, notes),
        initialize=partial(fit_new_heads, data, model, notes) if spec.fits_heads() else None,
        export=export,
        notes=notes,
    )


def _parameter_group(spec: ResolvedSpec, name: str) -> ParameterGroup:
    rate = spec.learning_rate
    if name.startswith("heads."):
        return ParameterGroup("heads", (spec.heads_learning_rate or rate) / rate)
    if ".modules_to_save." in name or ".trainable_tokens_delta." in name:
        return ParameterGroup("modules", (spec.modules_learning_rate or rate) / rate)
    is_b = ".lora_B." in name or ".lora_embedding_B." in name
    return ParameterGroup(
        "model" if spec.method == "full" else "adapter", spec.lora_plus_ratio if is_b else 1.0
    )


def _choose_path(
    spec: ResolvedSpec,
    data: PreparedData,
    model: TextModel,
    notes: list[str],
    meter: MemoryMeter,
    ranks: Ranks,
) -> FastPathReport:
    if not spec.fast_path:
        return FastPathReport(False, "fast_path is false.")
    backend = backend_for(spec, data.vocabulary.config, meter.device, model.plain.dtype)

    def worst_of_ranks(own: FastPathReport) -> FastPathReport:
        """Return a failure if any rank has one. Devices of different kinds round differently."""
        with meter.without_limit():
            return min(ranks.all_gather(own), key=lambda each: each.used)

    model.path, report = meter.within_limit(
        lambda: choose_path(model.plain, data.to_check(), backend, worst_of_ranks)
    )
    notes += failed_parts(model.plain, report)
    if Part.PACKING in model.path.parts and spec.dropout and data.vocabulary.architecture == "decoder":
        unjoined = "" if model.plain.dropout.hashed else ", and projections are not joined"
        notes.append(
            "dropout gives each example its own activations, so shared prefixes are not computed "
            f"once{unjoined}."
        )
    if isinstance(model.path, FastPath):  # the user can mend these; other fallbacks come with the model
        notes += model.path.backend.fallbacks
    if report.used and (unfused := next(filter(spec.differs, ("use_dora", "train_biases")), None)):
        notes.append(f"With {unfused}, the adapted layers are not fused, and run PEFT's own code.")
    return report


def _rotary_depends_on_batch(spec: ResolvedSpec, data: PreparedData) -> bool:
    """LongRoPE changes its frequencies for a whole batch once any row exceeds the original context."""
    rope = getattr(data.vocabulary.config.get_text_config(), "rope_parameters", None) or {}
    original_context = rope.get("original_max_position_embeddings", math.inf)
    longest = int(data.lengths.max()) + spec.max_completion_tokens * data.has_prompts
    if data.has_labels:  # KTO also runs each prompt with another example's answer
        longest = min(2 * longest, int(spec.max_seq_length))
    return rope.get("rope_type") == "longrope" and longest > original_context
