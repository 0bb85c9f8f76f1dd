"""Preparing a Stable Diffusion job's images, and then loading the model with its adapters."""

import logging
import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from loraworks.data.images.buckets import ImageCrop
from loraworks.data.images.report import contact_sheet_of
from loraworks.data.readers.sources import Uploads
from loraworks.data.sampling.order import ExampleOrder
from loraworks.devices.meters import MemoryMeter
from loraworks.distributed.group import Ranks
from loraworks.engine.task import Task
from loraworks.formats import outputs
from loraworks.memory.activations import Activations
from loraworks.memory.insufficient import insufficient_memory
from loraworks.models.diffusion.adapter import attach_adapters, trained_components
from loraworks.models.diffusion.components import load_component, meta_component
from loraworks.models.diffusion.tokenizers import load_tokenizers
from loraworks.planning.estimate import Workload
from loraworks.spec import ResolvedSpec, Spec
from loraworks.system.out_of_memory import unless_out_of_memory
from loraworks.tasks.builder import TaskBuilder
from loraworks.tasks.defaults import with_defaults
from loraworks.tasks.diffusion.batching import ImageBatching
from loraworks.tasks.diffusion.cache import Cache
from loraworks.tasks.diffusion.cost_model import CostModel
from loraworks.tasks.diffusion.examples import Examples
from loraworks.tasks.diffusion.inputs import DiffusionInputs
from loraworks.tasks.diffusion.settings import (
    image_data_report,
    image_schedule,
    read_images,
    with_image_defaults,
)
from loraworks.tasks.diffusion.task import diffusion_task

log = logging.getLogger(__name__)

_ENCODING_COPIES = 5  # of its first layer's output, that the autoencoder holds at once


class DiffusionTaskBuilder(TaskBuilder):
    def __init__(self, spec: Spec, uploads: Uploads, *, to_train: bool = True) -> None:
        self._pipeline, self._data = pipeline, data = read_images(spec, uploads, to_train=to_train)
        side = data.resolution // pipeline.multiple * pipeline.multiple
        self._square = ImageCrop((side, side), (side, side))
        spec, self.auto_settings = with_defaults(with_image_defaults(spec, data), image_schedule(spec, data))
        self._examples = examples = Examples(spec, data, self._square)
        self.order = ExampleOrder(spec, [np.arange(len(examples.train))])
        every = math.ceil(self.order.total_steps / 5) if spec.sample_steps == "auto" else spec.sample_steps
        prompts = list(dict.fromkeys(spec.sample_prompts or [data.train[0].caption])) if every else []
        self.spec = spec = spec.model_copy(update={"sample_steps": every, "sample_prompts": prompts})

        self._cost_model = cost_model = CostModel(spec, pipeline, examples.largest().crop)
        self.parameter_counts, self.fingerprint = cost_model.parameter_counts, data.fingerprint
        self.training_examples, self.held_out = len(examples.train), list(examples.held_out)
        self.data_report = image_data_report(pipeline, data)
        self.data_files = {outputs.CONTACT_SHEET: contact_sheet_of(self.data_report)}
        self.notes = list(self.data_report["notes"])
        mean = np.average(
            [cost_model.tokens(p.crop) for p in data.train], weights=[p.repeats for p in data.train]
        )
        images_per_example = 2 if spec.class_prompt else 1
        self.mean_length = float(mean) * images_per_example
        self._batching = ImageBatching(examples, cost_model, self.order.per_step, images_per_example)

    @cached_property
    def _inputs(self) -> DiffusionInputs:
        pipeline = self._pipeline
        return DiffusionInputs(
            pipeline,
            load_tokenizers(pipeline),
            Cache(pipeline),
            self._data,
            self._examples,
            self._cost_model,
            self._square,
        )

    def longest_activations(
        self, spec: Spec, dtype: torch.dtype, tiled: bool = False
    ) -> tuple[Activations, int]:
        tokens = self._batching.length(self._examples.largest())
        return self._cost_model.activations(dtype, tokens), tokens

    def workload(self, dtype: torch.dtype) -> Workload:
        batching, per_device = self._batching, math.ceil(self.order.per_step / self.spec.num_devices)
        decoding = "Samples are decoded in the memory that is left, in tiles if need be, and are not counted."
        return Workload(
            spec=self.spec,
            parameter_counts=self.parameter_counts,
            worst=batching.longest(min(256, per_device))[:256],
            per_step=self.order.per_step,
            steps=self.order.total_steps,
            mean_length=self.mean_length,
            flops=self._cost_model.flops(dtype),
            length=batching.length,
            cost=batching.cost,
            shortened=batching.shortened,
            traced=lambda micro_batch: self._cost_model.activations(dtype, batching.cost(micro_batch)),
            auto_settings=self.auto_settings,
            notes=[*self.notes, *[decoding] * bool(self.spec.sample_steps)],
        )

    def fill_cache(
        self, spec: ResolvedSpec, meter: MemoryMeter, ranks: Ranks, check_stop: Callable[[], None]
    ) -> None:
        inputs, data, pipeline = self._inputs, self._data, self._pipeline
        shown = [*data.train, *data.class_images]
        images = [(each, False) for each in (*shown, *data.held_out)]
        images += [(each, True) for each in shown if spec.random_flip]
        captions = [each.caption for each, _ in images] + ["", spec.class_prompt or ""] + spec.sample_prompts

        def fill(work: Callable[[], int], what: str, parts: list[str], working: int = 0) -> None:
            if (made := unless_out_of_memory(work)) != 0:
                meter.release()
            if made is None:
                weights = sum(
                    meta_component(pipeline, part, torch.float32).num_parameters() for part in parts
                )
                needed, fixes = meter.used() + 4 * (weights + working), ["lower resolution"] * bool(working)
                raise insufficient_memory(spec, meter, needed, f"to encode the {what}", fixes, fp32=False)
            log.info("Encoded %d %s that were not in the cache.", made, what)

        working = _ENCODING_COPIES * data.resolution**2 * pipeline.configs["vae"]["block_out_channels"][0]
        fill(partial(inputs.cache.fill_latents, images, meter, check_stop), "images", ["vae"], working)
        if not spec.train_text_encoder:
            texts = partial(inputs.cache.fill_texts, captions, inputs.tokenizers, meter, check_stop)
            fill(texts, "captions", pipeline.encoders)

    def load(
        self, spec: ResolvedSpec, dtype: torch.dtype, meter: MemoryMeter, sharded_over: Ranks | None
    ) -> Task:
        # This is outside the memory limit, which would count the whole of a mapped checkpoint.
        parts = {
            part: load_component(self._pipeline, part, meter.device, dtype)
            for part in trained_components(spec, self._pipeline)
        }
        meter.release()
        attach_adapters(spec, self._pipeline, model := torch.nn.ModuleDict(parts))
        return diffusion_task(spec, self._inputs, self._batching, model, dtype, meter)
