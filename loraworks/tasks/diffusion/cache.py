"""A disk cache of the VAE's latents and the frozen text encoders' embeddings.

With it, a training step needs none of those models. An entry is one safetensors file, named by FORMAT and a
hash of the model and the input. Entries are computed in fp32, where SDXL's VAE gives no NaN, so they serve
every precision.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loraworks.data.images.prepare import TrainingImage
from loraworks.data.tensor_cache import TensorCache, Tensors, is_whole, read_entry, write_entry
from loraworks.devices.meters import MemoryMeter
from loraworks.errors import ModelError
from loraworks.models.diffusion.components import load_component
from loraworks.models.diffusion.denoiser import TextEmbeddings, encode_text, token_ids
from loraworks.models.diffusion.layout import PipelineConfig
from loraworks.spec.paths import data_cache

FORMAT = 1


class Cache:
    def __init__(self, pipeline: PipelineConfig) -> None:
        self._pipeline, self._files = pipeline, TensorCache(data_cache() / "images", FORMAT)
        self._model = hashlib.sha256(pipeline.identity().encode(errors="replace")).hexdigest()

    def latent(self, image: TrainingImage, flipped: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean and standard deviation, each [channels, height, width], scaled for the UNet."""
        found = read_entry(self._of_image(image, flipped))
        return found["mean"], found["deviation"]

    def text(self, caption: str) -> TextEmbeddings:
        return TextEmbeddings(**read_entry(self._path("text", caption)))

    def fill_latents(
        self, wanted: Iterable[tuple[TrainingImage, bool]], meter: MemoryMeter, check_stop: Callable[[], None]
    ) -> int:
        """Encode the images that are not in the cache, and return how many there were."""
        pipeline = self._pipeline
        autoencoder = cache(lambda: load_component(pipeline, "vae", meter.device, torch.float32))

        def encoded(image: TrainingImage, flipped: bool) -> Tensors:
            vae, pixels = autoencoder(), torch.from_numpy(np.array(image.pixels())).permute(2, 0, 1)
            pixels = (pixels.flip(-1) if flipped else pixels).contiguous().to(meter.device) / 127.5 - 1
            found, scale = (
                meter.within_limit(lambda: vae.encode(pixels[None]).latent_dist),
                vae.config.scaling_factor,
            )
            if not found.mean.isfinite().all():
                raise ModelError(
                    f'The autoencoder of base_model "{pipeline.name}" gives NaN for {image.place}, even in '
                    "fp32. Use a checkpoint whose autoencoder is sound.",
                    "base_model",
                )
            return {"mean": found.mean[0] * scale, "deviation": found.std[0] * scale}

        return self._fill({self._of_image(*each): each for each in wanted}, encoded, check_stop)

    def fill_texts(
        self,
        captions: Iterable[str],
        tokenizers: Mapping[str, Any],
        meter: MemoryMeter,
        check_stop: Callable[[], None],
    ) -> int:
        pipeline = self._pipeline
        encoders = cache(
            lambda: {p: load_component(pipeline, p, meter.device, torch.float32) for p in pipeline.encoders}
        )

        def encoded(caption: str) -> Tensors:
            ids, loaded = token_ids(tokenizers, [caption]), encoders()
            return meter.within_limit(lambda: encode_text(pipeline, loaded, ids))._asdict()

        return self._fill({self._path("text", each): (each,) for each in captions}, encoded, check_stop)

    @torch.no_grad()
    def _fill(
        self, wanted: Mapping[Path, Any], make: Callable[..., Tensors], check_stop: Callable[[], None]
    ) -> int:
        """Compute the missing entries one at a time, so that none depends on the rest of a batch."""
        made = 0
        with self._files.filling():
            for path, arguments in wanted.items():
                check_stop()
                if not is_whole(path):
                    write_entry(path, make(*arguments))
                    made += 1
        return made

    def _of_image(self, image: TrainingImage, flipped: bool) -> Path:
        return self._path("latent", image.digest, image.crop.bucket, flipped)

    def _path(self, *key: object) -> Path:
        return self._files.path((self._model, key))
