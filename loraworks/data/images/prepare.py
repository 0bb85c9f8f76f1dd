"""From a spec to the pictures that are trained on, held out and kept as the class."""

import hashlib
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image

from loraworks.data.held_out import held_out_mask
from loraworks.data.images.album import Album
from loraworks.data.images.buckets import Fit, Size, bucket_sizes
from loraworks.data.images.pixels import fitted, upright_size
from loraworks.data.images.reading import AlbumReader, Entry, album_readers
from loraworks.data.sources import Uploads
from loraworks.errors import DataError
from loraworks.spec import ImageSpec


@dataclass(frozen=True)
class Picture:
    album: Album = field(repr=False, compare=False)
    name: str = field(repr=False)  # so that the same data under other names has the same fingerprint
    digest: str
    fit: Fit
    caption: str
    repeats: int

    @property
    def place(self) -> str:
        return self.album.place(self.name)

    def pixels(self, fit: Fit | None = None) -> Image.Image:
        if _digest(content := self.album.read(self.name)) != self.digest:
            raise DataError(f"{self.place} changed while it was being read. Start the job again.")
        return fitted(content, fit or self.fit)


@dataclass(frozen=True)
class Pictures:
    resolution: int
    train: list[Picture]
    held_out: list[Picture]
    of_class: list[Picture]
    readers: list[AlbumReader]

    @property
    def fingerprint(self) -> str:
        return _digest(repr((self.train, self.held_out, self.of_class)).encode())


def prepare_pictures(spec: ImageSpec, resolution: int, multiple: int, uploads: Uploads) -> Pictures:
    """The model takes sides that are a multiple of `multiple` pixels."""
    buckets, readers = (
        bucket_sizes(resolution, multiple, spec.max_aspect_ratio),
        [*album_readers(spec, uploads)],
    )
    found = {reader.role: reader.read(partial(_picture, reader.album, buckets)) for reader in readers}
    train, held_out = found["train"], found.get("held_out")
    if held_out is None:
        aside = held_out_mask(np.array([int(each.digest[:16], 16) for each in train], np.uint64), spec)
        train, held_out = ([p for p, out in zip(train, aside, strict=True) if out == side] for side in (0, 1))
    return Pictures(resolution, train, held_out, found.get("class", []), readers)


def _picture(album: Album, buckets: list[Size], entry: Entry) -> Picture:
    content = album.read(entry.name)
    fit = Fit.nearest(upright_size(content), buckets)
    return Picture(album, entry.name, _digest(content), fit, entry.caption, entry.repeats)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
