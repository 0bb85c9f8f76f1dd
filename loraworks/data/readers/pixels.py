"""Decoding an image file to the upright sRGB image that a viewer would show."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

from loraworks.data import limits
from loraworks.data.readers.rows import RowError
from loraworks.errors import first_line

Size = tuple[int, int]  # the width and the height

_UPRIGHT = {
    **{2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM},
    **{
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    },
}
_SIDEWAYS = (5, 6, 7, 8)
_TOO_MANY_PIXELS = f"it has more than the limit of {limits.PIXELS:,} pixels. Scale it down."


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        # Pillow warns of large images and odd metadata. Users' files reach only three of its decoders.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "WEBP")) as image,
        ):
            if image.width * image.height > limits.PIXELS:
                raise RowError(_TOO_MANY_PIXELS)
            yield image
    except (RowError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RowError(_TOO_MANY_PIXELS) from None
    except Image.UnidentifiedImageError:
        raise RowError("it is not a JPEG, PNG or WebP image. Export it again as one.") from None
    except Exception as error:
        raise RowError(f"it is damaged or cut short ({first_line(error)}). Export it again.") from None


def _orientation(image: Image.Image) -> int:
    with suppress(SyntaxError, ValueError, TypeError):  # viewers show an image whose EXIF is broken
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _turned_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def check_header(content: bytes) -> Size:
    """Return the image's size as it is stored, without decoding it."""
    with _opened(content) as image:
        return image.size


def upright_size(content: bytes) -> Size:
    """Return the image's size after rotation. The whole file is decoded, so that damage is found early."""
    with _opened(content) as image:
        width, height = image.size
        image.draft(None, (1, 1))
        image.load()
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def size_within(size: Size, pixels: int) -> Size:
    """Return the largest size of the same shape that has at most this many pixels, or `size` itself."""
    scale = min(1, (pixels / (size[0] * size[1])) ** 0.5)
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def load_upright(content: bytes, most_pixels: int) -> Image.Image:
    """Decode an image, turn it upright, and scale it down if it has too many pixels."""
    with _opened(content) as image:
        orientation, size = _orientation(image), size_within(image.size, most_pixels)
        image.draft(None, size)
        return _turned_upright(_to_srgb_on_white(image).resize(size, Image.Resampling.LANCZOS), orientation)


def load_cropped(content: bytes, scaled: Size, corner: Size, size: Size) -> Image.Image:
    """Decode an image, turn it upright, scale it to `scaled`, and return the part of `size` at `corner`."""
    with _opened(content) as image:
        orientation = _orientation(image)
        # A JPEG can be decoded at a fraction of its size. Twice what is needed loses nothing.
        image.draft(None, (2 * scaled[orientation in _SIDEWAYS], 2 * scaled[orientation not in _SIDEWAYS]))
        rgb = _turned_upright(_to_srgb_on_white(image), orientation)
        (left, top), (width, height) = corner, size
        x, y = rgb.width / scaled[0], rgb.height / scaled[1]
        box = left * x, top * y, min(rgb.width, (left + width) * x), min(rgb.height, (top + height) * y)
        return rgb.resize(size, Image.Resampling.LANCZOS, box)


def _to_srgb_on_white(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        levels = np.asarray(image)
        grey = (levels / np.float32(257)).round().astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    colours = rgba.convert("RGB") if rgba else image if image.mode == "CMYK" else image.convert("RGB")
    with suppress(ImageCms.PyCMSError):  # a profile that is broken, or for another mode, is ignored
        if profile:
            srgb = ImageCms.createProfile("sRGB")
            colours = (
                ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB") or colours
            )
    if not rgba:
        return colours.convert("RGB")
    return Image.composite(colours, Image.new("RGB", image.size, "white"), rgba.getchannel("A"))
