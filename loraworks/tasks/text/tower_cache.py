"""Running a frozen vision tower once for each picture, and keeping its output on disk."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from loraworks.data.prepare import PreparedData
from loraworks.data.tensor_cache import MAX_BYTES, TensorCache, is_whole, read_entry, write_entry
from loraworks.data.tokens.pictures import Picture, by_key
from loraworks.devices.meters import MemoryMeter
from loraworks.devices.selection import PRECISIONS
from loraworks.distributed.group import Ranks
from loraworks.errors import DataError, DoesNotFitError
from loraworks.formats import outputs
from loraworks.formats.provenance import BaseModelVersion
from loraworks.models.base import load_base
from loraworks.models.multimodal import ModelParts
from loraworks.models.vision import Tensors, run_tower, to_store
from loraworks.spec import Spec
from loraworks.spec.paths import data_cache
from loraworks.system.sizes import format_size

log = logging.getLogger(__name__)

FORMAT = 1
_PROCESSED_AT_ONCE = 8  # pictures, on as many threads, while an accelerator runs the tower


def is_tower_frozen(spec: Spec, parts: ModelParts) -> bool:
    """Say whether the job's tower gives what the base's does, from the first step to the last."""
    if not spec.initial_adapter:
        return spec.train_vision is not True
    with safe_open(Path(spec.initial_adapter, outputs.ADAPTER_WEIGHTS), "pt") as file:
        return not any(map(parts.in_tower, file.keys()))


class TowerCache:
    """An entry has one picture's embeddings, or what the projector reads if that is trained."""

    def __init__(self, spec: Spec, data: PreparedData, base: BaseModelVersion | None) -> None:
        self._spec, self._config, self.projected = spec, data.vocabulary.config, not spec.train_vision
        self._cache, self._dtype = (
            TensorCache(data_cache() / "towers", FORMAT),
            PRECISIONS[spec.mixed_precision],
        )
        self._key = (
            base and base.to_dict(),
            self._config.to_json_string(),
            data.processor.digest(),
            spec.quantization,
            spec.mixed_precision,
            self.projected,
        )

    def _entry(self, picture: Picture) -> Path:
        return self._cache.path([*self._key, picture.file.digest])

    def read(self, picture: Picture) -> Tensors:
        stored = read_entry(self._entry(picture))
        return {name: t.view(torch.bfloat16) if t.dtype == torch.int16 else t for name, t in stored.items()}

    def fill(
        self, pictures: Iterable[Picture], meter: MemoryMeter, ranks: Ranks, check_stop: Callable[[], None]
    ) -> None:
        """Compute the entries that are missing. If there are none, the tower is not loaded."""
        wanted = list(by_key(pictures).values())
        self._refuse_too_many(wanted)
        with self._cache.filling():
            whole = ranks.all_gather([is_whole(self._entry(picture)) for picture in wanted])
            missing = [picture for picture, *has in zip(wanted, *whole, strict=True) if not all(has)]
            if not missing:
                log.info("The vision tower's output is in the cache for all %d pictures.", len(wanted))
                return
            log.info("Running the vision tower on %d of %d pictures.", len(missing), len(wanted))
            # Each rank starts elsewhere, so those that share a disk also share the work.
            first = ranks.info.rank * len(missing) // ranks.size
            fill = partial(self._fill, missing[first:] + missing[:first], meter, check_stop)
            fitted = ranks.unless_out_of_memory(fill)
        meter.release()
        if not fitted:
            raise DoesNotFitError(
                f"The vision tower does not fit in {format_size(meter.budget)} with a picture of "
                f"{max(picture.layout.tokens for picture in missing):,} tokens. Lower max_image_pixels, or "
                "free some memory.",
                "max_image_pixels",
            )

    def _refuse_too_many(self, pictures: list[Picture]) -> None:
        text, vision = self._config.get_text_config(), self._config.vision_config
        values = sum(
            each.layout.tokens * text.hidden_size
            if self.projected
            else each.layout.patches * vision.hidden_size
            for each in pictures
        )
        size = values * (1 + len(getattr(vision, "deepstack_visual_indexes", ()))) * self._dtype.itemsize
        if size > MAX_BYTES:
            raise DataError(
                f"The vision tower's output would take {format_size(size)} on disk, and the limit is "
                f"{format_size(MAX_BYTES)}. Lower max_image_pixels, or use fewer pictures.",
                "max_image_pixels",
            )

    @torch.no_grad()
    def _fill(self, pictures: list[Picture], meter: MemoryMeter, check_stop: Callable[[], None]) -> bool:
        spec = self._spec
        # This is outside the memory limit, which would also count the mapped files.
        base = load_base(
            spec.base_reference, self._config, meter.device, self._dtype, spec.quantization, layers=1
        )
        meter.release()
        for done, (picture, inputs) in enumerate(self._processed(pictures, meter), 1):
            check_stop()
            if inputs:
                meter.within_limit(partial(self._write, base.eval(), picture, inputs, meter))
            if done % max(1, len(pictures) // 10) == 0:
                log.info("The vision tower has done %d%%.", 100 * done // len(pictures))
        return True

    def _processed(self, pictures: list[Picture], meter: MemoryMeter) -> Iterator[tuple[Picture, Any]]:
        """Yield each picture with its pixel values, or with None if another rank has written its entry."""

        def process(picture: Picture) -> tuple[Picture, Any]:
            return picture, None if is_whole(self._entry(picture)) else picture.process(picture.file)

        if meter.device.type == "cpu":
            yield from map(process, pictures)
            return
        with ThreadPoolExecutor(_PROCESSED_AT_ONCE) as pool:
            for first in range(0, len(pictures), _PROCESSED_AT_ONCE):
                yield from pool.map(process, pictures[first : first + _PROCESSED_AT_ONCE])

    def _write(self, base: PreTrainedModel, picture: Picture, inputs: Any, meter: MemoryMeter) -> None:
        found = to_store(run_tower(base, picture, inputs), self.projected)
        found = {name: tensor.clone() for name, tensor in found.items()}  # two projectors may read one tensor
        meter.sample()
        # Entries are read through NumPy, which has no bf16.
        stored = {
            n: t.contiguous().view(torch.int16) if t.dtype == torch.bfloat16 else t for n, t in found.items()
        }
        write_entry(self._entry(picture), stored)
