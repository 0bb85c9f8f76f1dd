"""Preparing a language model's data, and then loading the model with its adapter and heads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedModel

from loraworks.data.prepare import prepare
from loraworks.data.readers.sources import Uploads
from loraworks.data.report import data_report, held_out_rows
from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import ProcessGroup, Ranks
from loraworks.engine.task import Task
from loraworks.errors import SpecError
from loraworks.evaluation.comparison import Comparison
from loraworks.fast.layers import join_weights
from loraworks.fast.path import joins_projections
from loraworks.formats.checkpoint import RunIdentity
from loraworks.formats.provenance import BaseModelVersion, Origin
from loraworks.grading.parts import GraderContext
from loraworks.grading.runner import GraderRunner
from loraworks.hub.fingerprint import what_changed
from loraworks.hub.vocabulary import load_vocabulary
from loraworks.inference.heads import Head, load_heads
from loraworks.inference.text_model import TextModel
from loraworks.memory.activations import Activations
from loraworks.models.adapter import attach_adapter, own_biases
from loraworks.models.base import add_new_tokens, is_untrained_token, load_base, meta_model
from loraworks.models.description import ExportDescription
from loraworks.models.dropout import seed_dropout
from loraworks.models.initial_adapter import load_initial_weights, with_initial_adapter
from loraworks.models.kept_base import leaves_base_unchanged
from loraworks.models.multimodal import ModelParts
from loraworks.models.sharding import load_sharded
from loraworks.models.targets import fused_experts
from loraworks.models.vision import free_tower, use_stored
from loraworks.spec import ResolvedSpec, Spec
from loraworks.tasks.builder import TaskBuilder
from loraworks.tasks.defaults import TextJob, text_defaults, with_defaults
from loraworks.tasks.text.prompts import held_out_answers, longest_examples, mean_length, notes_on_prompts
from loraworks.tasks.text.settings import check_model, notes_on_labels, with_loss_weights
from loraworks.tasks.text.task import text_task
from loraworks.tasks.text.teacher import TeacherPass, check_teacher
from loraworks.tasks.text.tower_cache import TowerCache, is_tower_frozen
from loraworks.tasks.text.tracing import expected_parts, trace


class TextTaskBuilder(TaskBuilder):
    def __init__(
        self, spec: Spec, uploads: Uploads, origin: Origin, resumed: RunIdentity | None = None
    ) -> None:
        self.origin = origin
        spec = with_initial_adapter(spec, uploads)
        vocabulary = load_vocabulary(spec.base_reference)
        spec, self.parameter_counts, model_notes = check_model(spec, vocabulary.config)
        self.data = data = prepare(spec, vocabulary, uploads, resumed=resumed.data if resumed else None)
        spec = with_loss_weights(data.applied_to(spec), vocabulary.config)
        same_run = resumed if resumed and resumed.data == data.fingerprint else None  # or it may start over
        spec, self.auto_settings = with_defaults(spec, text_defaults(TextJob.of(spec, data)), same_run)
        self._comparison = Comparison(
            spec, data.vocabulary, data.heads, bool(data.template), uploads, data.tool_context
        )

        report = data_report(data)
        self.data_report = report | {"held_out_rows": held_out_rows(data)}
        # A job that cannot have blocks would refuse a block_size, if its resolved spec were submitted again.
        has_blocks = data.vocabulary.architecture == "decoder" and not (spec.heads or data.has_prompts)
        block_size = report["block_size"] if has_blocks else "auto"
        self.spec = spec.model_copy(
            update={"max_seq_length": report["max_seq_length"], "block_size": block_size}
        )
        self.notes = [*model_notes, *report["notes"], *self._comparison.notes]
        self.notes += notes_on_labels(spec, data.label_counts)
        self.fingerprint, self.order = data.fingerprint, data.order(spec)
        self.training_examples, self.held_out = len(data.train), data.held_out.tolist()
        self.mean_length = mean_length(self.spec, data)
        self.notes += notes_on_prompts(self.spec, data)
        context = GraderContext(spec.device, uploads)
        self._grader = GraderRunner(spec.grader, context=context) if spec.grader else None
        if self._grader:
            prompts = (data.example(number).extras for number in self._used_examples())
            self._grader.check_rows((extras["place"], extras["item"]) for extras in prompts)
            self.held_out_weight = held_out_answers(spec, data) / spec.num_generations
        self._notes_on_caches: list[str] = []
        self._tower_cache: TowerCache | None = None
        if spec.train_vision and not data.patches[data.train].any():
            raise SpecError(
                "train_vision is set, but no training example has a picture. Leave it out.", "train_vision"
            )
        if spec.max_image_pixels:  # the export needs the processor, even if the data has no pictures
            data.processor.check()
        if spec.teacher_model:
            check_teacher(spec, data, self._used_examples())

    def _used_examples(self) -> list[int]:
        return [*self.order.all_examples().tolist(), *self.held_out]

    def fill_cache(
        self, spec: ResolvedSpec, meter: MemoryMeter, ranks: Ranks, check_stop: Callable[[], None]
    ) -> None:
        if self.data.has_pictures:
            self._fill_tower_cache(spec, meter, ranks, check_stop)
        if not spec.teacher_model:
            return
        teacher = TeacherPass(
            spec, self.data, self._used_examples(), meter, ranks, check_stop, self.kept_base
        )
        if self.only_plans:
            self._notes_on_caches = [
                f"Before the first step, the teacher reads the data once, in about {teacher.probe():,.0f} s. "
                "That is not part of the expected time, and is skipped if its logits are in the cache."
            ]
        else:
            teacher.fill_cache()

    def _fill_tower_cache(
        self, spec: ResolvedSpec, meter: MemoryMeter, ranks: Ranks, check_stop: Callable[[], None]
    ) -> None:
        data = self.data
        if not is_tower_frozen(spec, ModelParts.of(meta_model(spec.base_reference, data.vocabulary.config))):
            return
        probed = [each.number for each in (*data.to_check(), *data.longest(self.order.per_step))]
        fitted = data.train.tolist() if spec.fits_heads() else []  # a head's fit draws from them all
        pictures = list(
            data.pictures(probed if self.only_plans else {*probed, *fitted, *self._used_examples()})
        )
        if self.only_plans:
            self._notes_on_caches = [
                "Before the first step, the vision tower reads each picture once. That is not part of the "
                "expected time, and is skipped for pictures that are in the cache."
            ]
        else:
            pictures += self._comparison.pictures()
        self._tower_cache = TowerCache(spec, data, self.origin.base_model)
        self._tower_cache.fill(pictures, meter, ranks, check_stop)

    @contextmanager
    def running_graders(self, ranks: Ranks, check_stop: Callable[[], None]) -> Iterator[None]:
        with self._grader or nullcontext():
            # Only the first rank grades. Ranks meet in `check_stop`, so it cannot call that alone.
            ranks.broadcast(partial(self._try_judges, check_stop if ranks.size == 1 else lambda: None))
            yield

    def _try_judges(self, poll: Callable[[], None]) -> None:
        self._comparison.try_judges(poll)
        if self._grader:
            self._grader.try_judges(poll)

    def longest_activations(
        self, spec: Spec, dtype: torch.dtype, tiled: bool = False
    ) -> tuple[Activations, int]:
        longest, config = longest_examples(self.spec, self.data, 1), self.data.vocabulary.config
        return trace(spec, config, dtype, longest, expected_parts(spec, config), tiled), len(longest[0].ids)

    def load(
        self, spec: ResolvedSpec, dtype: torch.dtype, meter: MemoryMeter, sharded_over: Ranks | None
    ) -> Task:
        config = self.data.vocabulary.config
        weight_dtype = torch.float32 if spec.method == "full" else dtype
        kept, cache = self.kept_base, self._tower_cache
        if sharded_over and self.data.has_pictures and not cache:
            raise SpecError(
                "The initial adapter is on the vision tower too, which cannot be sharded. Use ddp.",
                "parallelism",
            )
        if kept and (sharded_over or not leaves_base_unchanged(spec)):
            kept.drop()
            kept = None
        # The first two cases load outside the memory limit, which would also count the mapped files.
        if sharded_over:
            base = load_sharded(spec.base_reference, config, dtype, meter, cast(ProcessGroup, sharded_over))
            meter.release()
        elif spec.quantization != "none":
            base = load_base(spec.base_reference, config, meter.device, dtype, spec.quantization)
            meter.release()
        else:
            load = partial(load_base, spec.base_reference, config, meter.device, weight_dtype)
            # The last settings decide which weights are joined, and so where each is stored.
            key = spec.base_reference, self.origin.base_model, meter.device, weight_dtype
            joins = spec.fast_path, spec.dropout > 0, spec.use_dora, spec.target_modules, spec.train_vision
            base = meter.within_limit(partial(kept.model, (key, joins, bool(cache)), load) if kept else load)
        notes = list(self._notes_on_caches)
        text_model = meter.within_limit(lambda: self._with_adapter_and_heads(spec, base, dtype, notes))
        dropout = text_model.plain.dropout
        if spec.fast_path and joins_projections(dropout.drops, dropout.hashed):
            join_weights(text_model.model)
        if cache:
            use_stored(base, cache.read, cache.projected)
            if spec.method == "lora" and not sharded_over:  # a whole model is exported with its tower
                free_tower(base, keep_projectors=not cache.projected)
        return text_task(
            spec, self.data, self.origin.base_model, text_model, self._comparison, self._grader, notes
        )

    def _with_adapter_and_heads(
        self, spec: Spec, base: PreTrainedModel, dtype: torch.dtype, notes: list[str]
    ) -> TextModel:
        data, biases = self.data, own_biases(base) if spec.train_biases != "none" else []
        add_new_tokens(base, data.vocabulary)
        trained_token_ids = [*data.vocabulary.spellings, *self._untrained_terminator(spec, base, notes)]
        model = attach_adapter(spec, base, trained_token_ids)
        heads = [Head(each, base.config, spec.seed, base.device) for each in data.heads]
        if spec.initial_adapter:
            load_initial_weights(model, spec.initial_adapter)
            earlier = ExportDescription.find(Path(spec.initial_adapter))
            notes += _notes_on_other_base(earlier, self.origin.base_model)
            kept = [
                head for head in heads if earlier and any(head.outputs.same_as(e) for e in earlier.outputs)
            ]
            load_heads(kept, Path(spec.initial_adapter))
            notes += [
                f"The initial adapter has no head {head.name} of this kind with these labels, so a new one "
                "is trained."
                for head in heads
                if head not in kept
            ]
        if spec.method == "lora" and fused_experts(model):
            notes.append("The model's fused expert weights have no adapter, and are not trained.")
        text_model = TextModel(spec, model, data.vocabulary, heads, dtype, data.stop_ids, biases)
        seed_dropout(model, spec.dropout, text_model.plain.dropout, base.device.type)
        return text_model

    def _untrained_terminator(self, spec: Spec, base: PreTrainedModel, notes: list[str]) -> list[int]:
        """Return the end-of-turn token's id, in a list, if its embedding is untrained in the base model."""
        template, vocabulary = self.data.template, self.data.vocabulary
        if not template or template.terminator_id is None or spec.method == "full" or spec.initial_adapter:
            return []
        if template.terminator_id in vocabulary.spellings or not is_untrained_token(
            base, vocabulary, template.terminator_id
        ):
            return []
        notes.append(
            f"The base model never learnt {template.terminator}, which ends each answer, so that token's "
            "embedding is trained with the adapter."
        )
        return [template.terminator_id]


def _notes_on_other_base(earlier: ExportDescription | None, base: BaseModelVersion | None) -> list[str]:
    change = earlier and earlier.base_version and base and what_changed(earlier.base_version, base)
    return [f"The initial adapter was trained on another version of the base: {change}."] if change else []
