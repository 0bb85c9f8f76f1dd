"""Reading a job's image datasets. Every image is returned, counted as dropped, or reported as invalid."""

import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

from loraworks.data.images.captions import Captions, folder_repeats
from loraworks.data.images.collection import ImageCollection
from loraworks.data.readers.rows import RowError, RowStats
from loraworks.data.readers.sources import Uploads, find_source
from loraworks.data.records.reader import LISTED_FAULTS
from loraworks.errors import DataError, encodable
from loraworks.spec import Dataset, ImageSpec

T = TypeVar("T")
Role = Literal["train", "held_out", "class"]


class CaptionedImage(NamedTuple):
    name: str
    caption: str
    repeats: int


class ImageReader:
    """Reads the images that have one role. A training dataset may also hold the class images."""

    def __init__(self, collection: ImageCollection, role: Role, spec: ImageSpec, names: list[str]) -> None:
        self.collection, self.role, self.names, self.stats = collection, role, names, RowStats()
        self._spec = spec

    def read(self, load: Callable[[CaptionedImage], T]) -> list[T]:
        """Return `load(image)` for each image. If it raises a `RowError`, that image is invalid."""
        collection, stats, spec, found = self.collection, self.stats, self._spec, []
        captions = None if self.role == "class" and spec.class_prompt else Captions(collection, spec, stats)
        if self.role != "class" or spec.class_dataset():
            self._account_for_other_files(captions.used if captions else set())
            for error in captions.errors if captions else ():
                self._reject(error)
        for name in self.names:
            stats.rows += 1
            repeats = folder_repeats(collection, name)[0] if self.role == "train" else 1
            if not repeats:
                stats.dropped["its folder's name asks for 0 repeats"] += 1
                continue
            try:
                found.append(load(CaptionedImage(name, self._caption(captions, name), repeats)))
            except RowError as error:
                stats.dropped["invalid"] += 1
                self._reject(f"{collection.place(name)}: {error}")
        self._raise_faults()
        if not found:
            reasons = ", ".join(f"{reason}: {count}" for reason, count in stats.dropped.items())
            raise DataError(
                "\n".join([f"{collection.name} has no image left. Dropped: {reasons}.", *stats.invalid])
            )
        return found

    def _caption(self, captions: Captions | None, name: str) -> str:
        if captions is None:
            return self._spec.class_prompt or ""
        return captions.of_class_image(name) if self.role == "class" else captions.of(name)

    def _account_for_other_files(self, caption_files: set[str]) -> None:
        collection = self.collection
        others = sorted({*collection.names} - {*collection.images, *collection.unsupported} - caption_files)
        if not collection.images:
            listed = ", ".join([*collection.unsupported, *others][:5])
            raise DataError(
                f"{collection.name} holds no JPEG, PNG or WebP image.{listed and f' It has {listed}.'} "
                "Add some, or convert them."
            )
        remarks = {
            "image(s) are not JPEG, PNG or WebP, and are not used until converted": collection.unsupported,
            "file(s) are not training images or their captions, and were not read": others,
        }
        for remark, names in remarks.items():
            if names:
                self.stats.note(f"{collection.name}: {len(names)} {remark}: {', '.join(names[:5])}.")

    def _reject(self, fault: str) -> None:
        if len(self.stats.invalid) < LISTED_FAULTS:
            self.stats.invalid.append(encodable(fault))
        else:
            self._raise_faults()

    def _raise_faults(self) -> None:
        if self.stats.invalid and not self._spec.skip_invalid_rows:
            advice = "Fix that, or set skip_invalid_rows=true to leave such images out."
            raise DataError("\n".join([*self.stats.invalid, advice]))


def image_readers(
    spec: ImageSpec, uploads: Uploads, without: Container[str | None] = ()
) -> Iterator[ImageReader]:
    """Yield a reader for each of the job's image datasets, except the uploads in `without`."""
    datasets: dict[Role, Dataset | None] = {
        "train": spec.training_datasets()[0],
        "held_out": spec.eval_dataset(),
        "class": spec.class_dataset(),
    }
    for role, dataset in datasets.items():
        if not dataset or dataset.id in without:
            continue
        collection = ImageCollection(find_source(dataset, uploads), spec.encoding)
        class_files = collection.class_files if role == "train" else set()
        class_images = [name for name in collection.images if name in class_files]
        reader = ImageReader(collection, role, spec, [n for n in collection.images if n not in class_files])
        yield reader
        if class_images:
            about = f"{collection.name} has {len(class_images)} class image(s), such as {class_images[0]}"
            if spec.class_dataset() or spec.differs("num_class_images"):
                reader.stats.note(f"{about}. They are not used, since the settings ask for other ones.")
            else:
                reader.stats.note(f"{about}. They are used for prior preservation.")
                yield ImageReader(collection, "class", spec, class_images)


def has_images(spec: ImageSpec, uploads: Uploads, without: Container[str | None] = ()) -> bool:
    """Say whether any dataset, except the uploads in `without`, is a folder or zip with an image in it."""
    with suppress(DataError):
        return any(reader.collection.images for reader in image_readers(spec, uploads, without))
    return False


def check_images(spec: ImageSpec, uploads: Uploads, seconds: float, without: Container[str | None]) -> None:
    """Check every caption, and as many image headers as can be read in the given time."""
    from loraworks.data.readers.pixels import check_header

    deadline = time.monotonic() + seconds
    for reader in image_readers(spec, uploads, without):

        def check(entry: CaptionedImage, collection: ImageCollection = reader.collection) -> None:
            if time.monotonic() < deadline:
                check_header(collection.read(entry.name))

        reader.read(check)
