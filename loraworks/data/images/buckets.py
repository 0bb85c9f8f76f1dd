"""Aspect-ratio buckets: sizes of about the same area, so that cropping an image to one loses little."""

import math
from dataclasses import dataclass

from loraworks.data.readers.pixels import Size


def bucket_sizes(resolution: int, multiple: int, max_aspect_ratio: float) -> list[Size]:
    """Return every bucket with an area of about `resolution` squared and sides divisible by `multiple`."""
    short_sides = range(multiple, resolution + 1, multiple)
    wide = [(resolution**2 // short // multiple * multiple, short) for short in short_sides]
    wide = [size for size in wide if size[0] <= size[1] * max_aspect_ratio]
    return sorted({(short_sides[-1], short_sides[-1]), *wide, *(size[::-1] for size in wide)})


@dataclass(frozen=True)
class ImageCrop:
    """How an image is fitted to its bucket: scaled until it covers the bucket, then centre-cropped."""

    original: Size
    bucket: Size

    @classmethod
    def nearest(cls, original: Size, buckets: list[Size]) -> "ImageCrop":
        ratio = original[0] / original[1]
        return cls(original, min(buckets, key=lambda size: abs(math.log(size[0] / size[1] / ratio))))

    @property
    def scale(self) -> float:
        return max(self.bucket[0] / self.original[0], self.bucket[1] / self.original[1])

    @property
    def scaled(self) -> Size:
        return round(self.original[0] * self.scale), round(self.original[1] * self.scale)

    @property
    def cropped(self) -> float:
        """The fraction of the image that the crop removes."""
        return 1 - math.prod(self.bucket) / math.prod(self.scaled)

    def corner(self, flipped: bool = False) -> tuple[int, int]:
        """Return the left and top coordinates of the crop in the scaled image."""
        excess_x, excess_y = self.scaled[0] - self.bucket[0], self.scaled[1] - self.bucket[1]
        return (excess_x + flipped) // 2, excess_y // 2
