"""Preparing a job's training, held-out and class images."""

import hashlib
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import numpy as np
from PIL import Image

from loraworks.data.images.buckets import ImageCrop, Size, bucket_sizes
from loraworks.data.images.collection import ImageCollection
from loraworks.data.images.reader import CaptionedImage, ImageReader, image_readers
from loraworks.data.readers.pixels import load_cropped, upright_size
from loraworks.data.readers.sources import Uploads
from loraworks.data.sampling.held_out import held_out_mask
from loraworks.errors import DataError
from loraworks.spec import ImageSpec


@dataclass(frozen=True)
class TrainingImage:
    """A checked image with its crop and caption. Its pixels are read again when they are needed."""

    collection: ImageCollection = field(compare=False)
    name: str
    digest: str
    crop: ImageCrop
    caption: str
    repeats: int

    @property
    def place(self) -> str:
        return self.collection.place(self.name)

    def pixels(self, crop: ImageCrop | None = None) -> Image.Image:
        if _digest(content := self.collection.read(self.name)) != self.digest:
            raise DataError(f"{self.place} changed while it was being read. Start the job again.")
        crop = crop or self.crop
        return load_cropped(content, crop.scaled, crop.corner(), crop.bucket)


@dataclass(frozen=True)
class PreparedImages:
    resolution: int
    train: list[TrainingImage]
    held_out: list[TrainingImage]
    class_images: list[TrainingImage]
    readers: list[ImageReader]

    @property
    def fingerprint(self) -> str:
        """Identify the data, whatever its files are called. Checkpoints store this, so it must not change."""
        groups = self.train, self.held_out, self.class_images
        text = ", ".join(f"[{', '.join(map(_fingerprint_text, group))}]" for group in groups)
        return _digest(f"({text})".encode())


def _fingerprint_text(image: TrainingImage) -> str:
    crop = f"Fit(original={image.crop.original}, bucket={image.crop.bucket})"
    return f"Picture(digest={image.digest!r}, fit={crop}, caption={image.caption!r}, repeats={image.repeats})"


def prepare_images(spec: ImageSpec, resolution: int, multiple: int, uploads: Uploads) -> PreparedImages:
    """Read and check every image, and assign it a bucket whose sides are divisible by `multiple`."""
    buckets = bucket_sizes(resolution, multiple, spec.max_aspect_ratio)
    readers = list(image_readers(spec, uploads))
    found = {
        reader.role: reader.read(partial(_training_image, reader.collection, buckets)) for reader in readers
    }
    train, held_out = found["train"], found.get("held_out")
    if held_out is None:
        mask = held_out_mask(np.array([int(image.digest[:16], 16) for image in train], np.uint64), spec)
        train, held_out = list(compress(train, ~mask)), list(compress(train, mask))
    return PreparedImages(resolution, train, held_out, found.get("class", []), readers)


def _training_image(collection: ImageCollection, buckets: list[Size], entry: CaptionedImage) -> TrainingImage:
    content = collection.read(entry.name)
    crop = ImageCrop.nearest(upright_size(content), buckets)
    return TrainingImage(collection, entry.name, _digest(content), crop, entry.caption, entry.repeats)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
