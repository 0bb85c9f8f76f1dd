"""What a task is given to learn from."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.pictures import NO_PICTURES, Pictures

# The signs of a preference pair's sides. ORPO adds the prompt as a side that only the next-token loss reads.
CHOSEN, REJECTED, PROMPT = 1, -1, 0


class Example(NamedTuple):
    """`extras` may have:

    - `targets`: each head's label. At the level of tokens, a list of `[position, label]`.
    - `by_token` and `words`: which heads those are, and the position of each word's last token.
    - `prompt`: the position of the last token before the last answer.
    - `sides`: for a preference pair, whose sequences lie end to end, the length and the sign of each.
    - `label`: whether the answer is good, for KTO.
    - `item`, `place` and `tools`: a prompt's row, where that is, and the tools that its answer may call.
    - `advantage`: how much better a sampled answer is than the others to its prompt.

    An encoder-decoder's sequence is its source, which is not trained, and then its target.
    """

    number: int
    ids: np.ndarray
    labels: np.ndarray  # unshifted, with IGNORED where nothing is trained
    extras: Mapping[str, Any] = MappingProxyType({})
    pictures: Pictures = NO_PICTURES  # those that its negative ids stand for

    def shortened(self, length: int) -> "Example":
        """Return the example's first tokens, all of them trained, for a memory probe."""
        ids = self.ids[:length]
        return Example(self.number, ids, np.where(ids < 0, IGNORED, ids), pictures=self.pictures)

    @property
    def trained_tokens(self) -> int:
        """The number of tokens that the next-token loss is taken on."""
        return int((self.labels[1:] != IGNORED).sum())

    @property
    def answer_start(self) -> int:
        """The position of the first trained token."""
        return int((self.labels != IGNORED).argmax())

    def sides(self) -> list[tuple["Example", int]]:
        """Return the sequences that go through the model, each with its sign."""
        if "sides" not in self.extras:
            return [(self, CHOSEN)]
        lengths, signs = zip(*self.extras["sides"], strict=True)
        cuts = np.cumsum(lengths)[:-1]
        parts = zip(np.split(self.ids, cuts), np.split(self.labels, cuts), signs, strict=True)
        return [
            (Example(self.number, ids, labels, pictures=self.pictures), sign) for ids, labels, sign in parts
        ]


def sequences_of(examples: Iterable[Example]) -> list[Example]:
    return [sequence for example in examples for sequence, _ in example.sides()]
