"""A model's own processor, which says how many tokens a picture takes, and turns it into pixel values.

Its image processor is always the Pillow one. So torchvision is not needed, and having it changes no result.
"""

import copy
import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import transformers

from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import PictureFile
from loraworks.data.rendering.renderer import Rendered
from loraworks.data.tokens.pictures import MAX_TOKENS, Layout, Picture
from loraworks.errors import ModelError, SpecError, first_line
from loraworks.hub.download import download
from loraworks.hub.families import VisionFamily, family_of, vision_family
from loraworks.hub.loading import loading
from loraworks.hub.vocabulary import Vocabulary, load_vocabulary

# Qwen's processors allow 16,384 tokens for one picture, which is twice the default `max_seq_length`.
_DEFAULT_AREA = 2**21
_MAX_DECODED_PIXELS = 2**24  # a larger picture is scaled down first, because processors copy it as floats
_KEPT_SIZES = 4096
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class PictureProcessor:
    """The processor's files are read when the first picture is met."""

    def __init__(self, vocabulary: Vocabulary, max_pixels: int | None) -> None:
        self._vocabulary, self._max_pixels = vocabulary, max_pixels
        self._layout = lru_cache(1024)(self._layout_for_size)
        self._last_sizes: dict[str, tuple[int, int]] = {}  # by digest. A row is rendered for each answer.

    def require_vision(self) -> VisionFamily:
        """Return how the model reads pictures, or raise if it reads none."""
        return vision_family(self._vocabulary.config, self._vocabulary.name.partition("@")[0])

    def check(self) -> None:
        """Raise now if the processor cannot be loaded, or cannot keep to `max_image_pixels`."""
        self.digest()

    @cached_property
    def _processor(self) -> Any:
        family, name = self.require_vision(), self._vocabulary.name
        source = download(name)
        if not any((source.folder / f"{kind}processor_config.json").is_file() for kind in ("", "pre")):
            raise ModelError(
                f'base_model "{name}" has no preprocessor_config.json, which pictures need. Save its '
                "processor into the same folder.",
                "base_model",
            )
        with loading(name, "processor"):
            published = processor_class(family.processor)
            # This lets the video processor be None. It has no Pillow form, and videos are not read.
            own: Any = type(
                published.__name__, (published,), {"check_argument_for_proper_class": lambda *_: None}
            )
            parts = {
                "image_processor": getattr(transformers, family.image_processor).from_pretrained(
                    source.folder
                ),
                "tokenizer": copy.deepcopy(self._vocabulary.tokenizer),  # a processor may add tokens to it
                "video_processor": None,
            }
            settings = own.get_processor_dict(source.folder)[0]
            processor = own.from_dict(settings | {kind: parts[kind] for kind in own.get_attributes()})
        processor.image_processor.size = self._size(processor.image_processor)
        return processor

    def _size(self, images: Any) -> Any:
        """Return the image processor's `size`, lowered to keep a picture within `max_image_pixels`."""
        size, limit, kind = copy.copy(images.size), self._max_pixels, self.require_vision().size_limit
        if kind == "area":
            size.longest_edge = min(size.longest_edge, limit or _DEFAULT_AREA)
            size.shortest_edge = min(size.shortest_edge, size.longest_edge)
        elif kind == "fixed" and limit and limit < size.height * size.width:
            raise SpecError(
                f"max_image_pixels is {limit:,}, but this model scales every picture to {size.width} by "
                f"{size.height} pixels. Leave it out.",
                "max_image_pixels",
            )
        elif kind != "fixed" and limit:
            step = images.max_image_size["longest_edge"] if kind == "tiles" else 1
            size.longest_edge = min(size.longest_edge, max(1, math.isqrt(limit) // step) * step)
        return size

    @property
    def size(self) -> dict[str, int]:
        return dict(self._processor.image_processor.size)

    @property
    def token(self) -> str:
        """What the chat template writes for a picture."""
        return str(self._processor.image_token)

    @property
    def chat_template(self) -> str | None:
        template = self._processor.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def digest(self) -> str:
        """Return a hash of all that decides a picture's tokens and pixel values."""
        described = self._processor.to_json_string() + self._processor.image_processor.to_json_string()
        return hashlib.sha256(f"{described}{transformers.__version__}".encode()).hexdigest()[:32]

    def _picture(self, file: PictureFile) -> tuple[Picture, str]:
        """Raises `RowError` if the file is not a picture that the model takes."""
        from loraworks.data.readers.pixels import upright_size

        if file.digest not in (sizes := self._last_sizes):
            if len(sizes) >= _KEPT_SIZES:
                sizes.clear()
            content = file.read()
            with _about(file):
                sizes[file.digest] = upright_size(content)
        with _about(file):
            layout, text = self._layout(*sizes[file.digest])
        return Picture(file, layout, self.process), text

    def _layout_for_size(self, width: int, height: int) -> tuple[Layout, str]:
        """Return what any picture of this size becomes, and the text that the processor writes for it."""
        from PIL import Image

        from loraworks.data.readers.pixels import size_within

        blank = Image.new("RGB", size_within((width, height), _MAX_DECODED_PIXELS), "white")
        found, config = self._call(blank, return_text_replacement_offsets=True), self._vocabulary.config
        tokens = int((np.asarray(found["input_ids"]) == config.image_token_id).sum())
        if not 0 < tokens < MAX_TOKENS:
            raise RowError(f"it takes {tokens:,} tokens, where 1 to {MAX_TOKENS - 1:,} are possible.")
        vision, has_grid = config.vision_config, self.require_vision().grid
        columns = int(found["image_grid_thw"][0][2]) // vision.spatial_merge_size if has_grid else 0
        patch = 3 * vision.patch_size**2 * getattr(vision, "temporal_patch_size", 1)
        layout = Layout(width, height, tokens, columns, math.prod(np.shape(found["pixel_values"])) // patch)
        return layout, found["text_replacement_offsets"][0][0]["replacement"]

    def _call(self, image: Any, **options: Any) -> Any:
        processor = self._processor
        try:
            return processor(images=[[image]], text=[self.token], add_special_tokens=False, **options)
        except (ValueError, ArithmeticError, IndexError) as error:
            raise RowError(f"the model's processor refuses it ({first_line(error)}).") from None

    def process(self, file: PictureFile) -> dict[str, Any]:
        from loraworks.data.readers.pixels import load_upright

        content = file.read()
        with _about(file):
            found = self._call(load_upright(content, _MAX_DECODED_PIXELS), return_tensors="pt")
        return {name: value for name, value in found.items() if name not in _TEXT_INPUTS}

    def expanded(self, rendered: Rendered) -> tuple[Rendered, list[Picture]]:
        """Replace the template's token for each picture with the text that the processor writes for it."""
        found, (text, *rest) = list(map(self._picture, rendered.pictures)), rendered.text.split(self.token)
        spans = np.array(rendered.spans, np.int64).reshape(-1, 2)
        for (_, replacement), after in zip(found, rest, strict=True):
            spans[spans > len(text)] += len(replacement) - len(self.token)
            text += replacement + after
        pictures = [picture for picture, _ in found]
        return rendered._replace(text=text, spans=[(a, b) for a, b in spans.tolist()]), pictures

    def marked(self, ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        """Give the picture tokens of an expanded text their own ids."""
        marked, own = np.array(ids, np.int64), np.concatenate([picture.ids() for picture in pictures])
        token = self._vocabulary.config.image_token_id
        if (marked == token).sum() != len(own):
            spelt = self._vocabulary.tokenizer.convert_ids_to_tokens(token)
            raise RowError(f"its text has {spelt}, which this model keeps for pictures. Remove it.")
        marked[marked == token] = own
        return marked.tolist()


def with_processors_template(vocabulary: Vocabulary) -> Vocabulary:
    """Return the vocabulary with its processor's chat template, or itself if that has none or the same."""
    template = PictureProcessor(vocabulary, None).chat_template
    if template in (None, vocabulary.tokenizer.chat_template):
        return vocabulary
    (tokenizer := copy.deepcopy(vocabulary.tokenizer)).chat_template = template
    return replace(vocabulary, tokenizer=tokenizer)


def published_vocabulary(name: str) -> Vocabulary:
    """Load the vocabulary of a model that no run has trained. Some have only their processor's template."""
    vocabulary = load_vocabulary(name)
    if vocabulary.tokenizer.chat_template or not family_of(vocabulary.config).vision:
        return vocabulary
    has_template = (download(name).folder / "chat_template.json").is_file()
    return with_processors_template(vocabulary) if has_template else vocabulary


def processor_class(path: str) -> Any:
    """Import a processor by its path in `transformers.models`, with or without torchvision."""
    module, _, name = f"transformers.models.{path}".rpartition(".")
    if name != "PixtralProcessor" or find_spec("torchvision"):
        return getattr(import_module(module), name)
    # Its module imports a function from the torchvision form, and the Pillow form has that function too.
    torchvision_form = module.replace("processing_", "image_processing_")
    sys.modules[torchvision_form] = import_module(module.replace("processing_", "image_processing_pil_"))
    try:
        return getattr(import_module(module), name)
    finally:
        del sys.modules[torchvision_form]


@contextmanager
def _about(file: PictureFile) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(f"{file.name} cannot be used: {error}") from None
