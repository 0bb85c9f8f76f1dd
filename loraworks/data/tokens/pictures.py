"""How pictures appear among an example's token ids.

A model gives all picture tokens one id. Here each has a negative id of its own, made of the picture's digest
and the token's place in it. So whatever compares ids, as prefix sharing and the generator's cache do, tells
pictures apart and shares equal ones, and any slice of the ids still says what it shows.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from loraworks.data.records.record import PictureFile

MAX_TOKENS = 2**16  # of one picture


class Layout(NamedTuple):
    """What a model's processor makes of a picture."""

    width: int  # in pixels, upright and before any scaling
    height: int
    tokens: int
    columns: int  # of tokens, if the model gives each its row and column as its position, and otherwise 0
    patches: int  # which the vision tower reads


@dataclass(frozen=True)
class Picture:
    file: PictureFile
    layout: Layout
    process: Callable[[PictureFile], dict[str, Any]]  # gives the arguments of `get_image_features`

    @property
    def key(self) -> int:
        """Models that share a batch may scale one file to different sizes, so its tokens count too.

        It is at least 1, so no id is as near to 0 as IGNORED is.
        """
        return int(self.file.digest[:12], 16) // 4 + self.layout.tokens

    def ids(self) -> np.ndarray:
        return -(self.key * MAX_TOKENS + np.arange(self.layout.tokens, dtype=np.int64))


Pictures = Mapping[int, Picture]  # by key
NO_PICTURES: Pictures = MappingProxyType({})


def by_key(pictures: Iterable[Picture]) -> Pictures:
    return {picture.key: picture for picture in pictures} or NO_PICTURES


def merged(several: Iterable[Pictures]) -> Pictures:
    return {key: picture for pictures in several for key, picture in pictures.items()} or NO_PICTURES


def keys_and_places(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the picture that each of these negative ids belongs to, and its place in that one."""
    return np.divmod(-ids, MAX_TOKENS)


def in_order(ids: np.ndarray, pictures: Pictures) -> list[Picture]:
    """Return the pictures that start among these ids. One that is shown twice is listed twice."""
    keys, places = keys_and_places(ids[ids < 0])
    return [pictures[key] for key in keys[places == 0].tolist()]


def runs(ids: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each unbroken run of picture tokens."""
    edges = np.flatnonzero(np.diff(ids < 0, prepend=False, append=False)).tolist()
    return zip(edges[::2], edges[1::2], strict=True)


def before_picture(ids: list[int], cut: int) -> int:
    """Move a cut that would divide a picture back to where that picture starts."""
    following = next((each for each in ids[cut:] if each < 0), None)
    if following is None or not (place := -following % MAX_TOKENS):
        return cut
    return cut - 1 - ids[cut - 1 :: -1].index(following + place)


def position_offsets(ids: np.ndarray, pictures: Pictures) -> np.ndarray:
    """Return what Qwen's multimodal rotary embedding adds to each token's index, [3, tokens].

    A picture's tokens have its time, their row and their column. The text goes on from the largest of them.
    """
    offsets = np.zeros((3, len(ids)), np.int64)
    for start, end in runs(ids):
        keys, places = keys_and_places(ids[start:end])
        grid = np.stack([0 * places, *np.divmod(places, pictures[int(keys[0])].layout.columns)])
        offsets[:, start:end] += grid - np.arange(end - start)
        offsets[:, end:] += grid.max() + 1 - (end - start)
    return offsets
