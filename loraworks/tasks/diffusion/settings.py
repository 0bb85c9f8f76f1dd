"""Reading an image job's data, and resolving its `auto` settings. Nothing here imports torch."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from loraworks.data.images.prepare import PreparedImages, prepare_images
from loraworks.data.images.report import image_report
from loraworks.data.readers.sources import Uploads
from loraworks.errors import ModelError, SpecError
from loraworks.formats.plan import AutoSetting
from loraworks.hub.modality import refuse_text_settings
from loraworks.models.diffusion.layout import PipelineConfig, find_pipeline_config
from loraworks.models.diffusion.tokenizers import load_tokenizers
from loraworks.spec import Spec

_LEARNING_RATE = 1e-4
_TIMES_SEEN, _FEWEST_STEPS, _MOST_STEPS = 100, 500, 3000


def read_images(spec: Spec, uploads: Uploads, *, to_train: bool) -> tuple[PipelineConfig, PreparedImages]:
    refuse_text_settings(spec)
    if spec.sample_steps == 0 and spec.sample_prompts:
        raise SpecError(
            "sample_prompts are not generated, since sample_steps is 0. Leave one out.", "sample_prompts"
        )
    pipeline = find_pipeline_config(spec, to_train=to_train)
    resolution = pipeline.resolution if spec.resolution == "auto" else spec.resolution
    if resolution < pipeline.multiple:
        raise SpecError(
            f"resolution should be at least {pipeline.multiple} for {pipeline.name}.", "resolution"
        )
    return pipeline, prepare_images(spec, resolution, pipeline.multiple, uploads)


def image_data_report(pipeline: PipelineConfig, data: PreparedImages) -> dict[str, Any]:
    tokenizer = None
    with suppress(ModelError):  # a report can do without; training says what is missing
        tokenizer = load_tokenizers(pipeline)["text_encoder"]
    return image_report(
        data,
        lambda caption: bool(tokenizer and len(tokenizer(caption).input_ids) > tokenizer.model_max_length),
    )


def image_schedule(spec: Spec, data: PreparedImages) -> Iterator[AutoSetting]:
    images, examples = len(data.train), sum(each.repeats for each in data.train)
    batch_size = spec.batch_size if spec.batch_size != "auto" else 2 if images < 64 else 4
    per_step = min(examples, batch_size * spec.gradient_accumulation_steps)
    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _TIMES_SEEN * images // per_step))
    yield AutoSetting("batch_size", batch_size, f"It suits a dataset of {images:,} image(s).")
    yield AutoSetting(
        "num_epochs",
        steps / math.ceil(examples / per_step),
        f"It makes {steps:,} steps. Each image is shown {_TIMES_SEEN} times, in at least {_FEWEST_STEPS} "
        f"steps and at most {_MOST_STEPS:,}.",
    )
    for setting, value in (("learning_rate", _LEARNING_RATE), ("warmup_ratio", 0)):
        yield AutoSetting(setting, value, "It is the customary value for Stable Diffusion.")


def with_image_defaults(spec: Spec, data: PreparedImages) -> Spec:
    usual = {
        "resolution": data.resolution,
        # Class images that were found in the dataset turn prior preservation on.
        "class_prompt": data.class_images[0].caption if data.class_images else None,
    }
    return spec.model_copy(update={name: value for name, value in usual.items() if not spec.differs(name)})
