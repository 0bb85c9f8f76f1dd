"""A record's tokens, on their way to the cache."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import IGNORED, Record
from loraworks.data.rendering.renderer import Span
from loraworks.data.tokens.examples import CHOSEN, PROMPT, Example
from loraworks.data.tokens.pictures import NO_PICTURES, Pictures
from loraworks.spec import Head


class TokenSequence(NamedTuple):
    record: Record
    ids: list[int]
    spans: list[Span]  # of tokens
    block: int = 0
    truncated: bool = False
    side: int = CHOSEN
    extras: Mapping[str, Any] = MappingProxyType({})  # as `Example` describes them
    pictures: Pictures = NO_PICTURES

    @property
    def trained(self) -> int:
        """Nothing predicts the first token, so it does not count."""
        if self.pictures:
            return self.mask().count(1, 1)
        return sum(end - max(start, 1) for start, end in self.spans if end > max(start, 1))

    def mask(self) -> bytearray:
        mask = bytearray(len(self.ids))
        for start, end in self.spans:
            mask[start:end] = b"\1" * (end - start)
        if self.pictures:  # a picture is read, and never predicted
            np.frombuffer(mask, bool)[np.array(self.ids) < 0] = False
        return mask

    def example(self) -> Example:
        ids = np.array(self.ids, np.int64)
        labels = np.where(np.frombuffer(self.mask(), bool), ids, IGNORED)
        return Example(self.record.row, ids, labels, self.extras, self.pictures)

    def without(self, first: int, end: int) -> "TokenSequence":
        """Return the sequence with tokens `first` to `end` cut out. No labelled word may follow them."""

        def moved(position: int) -> int:
            return position if position <= first else max(first, position - (end - first))

        extras = dict(self.extras)
        if "targets" in extras and first < end:
            targets, words = dict(extras["targets"]), extras.get("words", [])
            for name in extras.get("by_token", ()):
                targets[name] = [[at, label] for at, label in targets[name] if at < first] or None
            extras["targets"] = {name: label for name, label in targets.items() if label is not None}
            extras["by_token"] = [name for name in extras.get("by_token", ()) if name in extras["targets"]]
            extras |= {"prompt": min(extras["prompt"], len(self.ids) - (end - first) - 1)}
            extras |= {"words": [at for at in words if at < first]} if words else {}
        spans = [(moved(a), moved(b)) for a, b in self.spans if moved(a) < moved(b)]
        ids = self.ids[:first] + self.ids[end:]
        return self._replace(ids=ids, spans=spans, extras=extras, truncated=self.truncated or first < end)


def with_targets(sequence: TokenSequence, heads: list[Head], words: list[int] | None) -> TokenSequence:
    """Add the heads' labels to a sequence.

    `words` has the position of each word's last token, or of each id that the row gave.
    """
    if not heads:
        return sequence
    targets, length = dict(sequence.record.targets or {}), len(sequence.ids)
    by_token = [head for head in heads if head.level == "token" and head.name in targets]
    for head in by_token:
        what, labels = f'"{head.column}", which the head {head.name} learns,', targets.pop(head.name)
        if words is None:
            raise RowError(f"{what} has a label for each word, which needs a text and not a conversation.")
        if len(labels) != len(words):
            raise RowError(f"{what} has {len(labels)} labels for {len(words)} words or ids. They must match.")
        pairs = zip(words, labels, strict=True)
        if placed := [[at, label] for at, label in pairs if label is not None and 0 <= at < length]:
            targets[head.name] = placed
    answer = sequence.spans[-1][0] if sequence.spans else 0
    extras = {"targets": targets, "prompt": (answer or length) - 1}
    if any(head.level == "token" for head in heads):
        extras |= {"by_token": [head.name for head in by_token if head.name in targets], "words": words or []}
    return sequence._replace(extras=extras)


def prompt_side(chosen: TokenSequence) -> TokenSequence:
    """Return the tokens before an answer, all trained. The fast path runs them in the answer's own rows."""
    end = chosen.spans[0][0]
    return TokenSequence(chosen.record, chosen.ids[:end], [(0, end)], side=PROMPT)


def joined(sides: list[TokenSequence]) -> TokenSequence:
    """Join a preference pair into one example, so that no split or shuffle separates its sides."""
    ids: list[int] = []
    spans: list[Span] = []
    for side in sides:
        spans += [(len(ids) + start, len(ids) + end) for start, end in side.spans]
        ids += side.ids
    extras = {"sides": [[len(side.ids), side.side] for side in sides]}
    truncated = any(side.truncated for side in sides)
    return TokenSequence(
        sides[0].record, ids, spans, 0, truncated, extras=extras, pictures=sides[-1].pictures
    )
