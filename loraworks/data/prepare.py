"""A spec's data, tokenised and split: what a job trains and evaluates on."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loraworks.data.examples import IGNORED, Example
from loraworks.data.held_out import held_out_mask
from loraworks.data.labels import settle_heads
from loraworks.data.reading import RecordReader, holds_preferences, record_readers
from loraworks.data.sequences import Sequence
from loraworks.data.sources import Uploads
from loraworks.data.templates import ChatTemplate
from loraworks.data.token_cache import Tokens, cached
from loraworks.data.tokenizing import Encoder, settle_lengths
from loraworks.models.vocabulary import Vocabulary
from loraworks.paths import default_home
from loraworks.spec import DataSpec

# Every data setting is part of a cache entry's key, except these, which act after it or are in
# the key in another way.
_NOT_IN_CACHE_KEY = {
    *("dataset_path", "dataset_id", "dataset_name", "datasets", "eval_dataset_path", "eval_dataset_id"),
    *("eval_fraction", "shuffle", "seed"),
}


@dataclass(frozen=True)
class Part:
    name: str
    tokens: Tokens
    digest: str
    from_cache: bool


class Prepared:
    """Sequences are numbered through all the parts, the held-out dataset's last."""

    def __init__(self, spec: DataSpec, vocabulary: Vocabulary, parts: list[Part]) -> None:
        self.spec, self.vocabulary, self.parts = spec, vocabulary, parts
        self.starts = np.cumsum([0, *(len(part.tokens) for part in parts)])
        self.lengths, self.trained = self.column("length"), self.column("trained")
        end = int(self.starts[len(spec.training_datasets())])
        if spec.eval_dataset():
            self.train, self.held_out = np.arange(end), np.arange(end, self.starts[-1])
        else:
            held = held_out_mask(self.column("key"), spec)
            self.train, self.held_out = np.flatnonzero(~held), np.flatnonzero(held)

        summaries = [part.tokens.summary for part in parts]
        self.forms_used = sorted({form for summary in summaries for form in summary["forms"]})
        chat = any(summary["conversations"] for summary in summaries)
        self.template = ChatTemplate(vocabulary.tokenizer, spec.chat_template) if chat else None
        tallies, count = [(part.name, part.tokens.summary) for part in parts], len(spec.training_datasets())
        self.preferences = holds_preferences(spec, tallies)
        self.heads = settle_heads(spec.heads, tallies[:count], tallies[count:])

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.tokens.index[name] for part in self.parts])

    def part_of(self, numbers: Any) -> Any:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def example(self, number: int) -> Example:
        part = self.part_of(number)
        ids, trained, extras = self.parts[part].tokens[number - self.starts[part]]
        return Example(int(number), ids, np.where(trained, ids, IGNORED), extras)

    def longest(self, count: int) -> list[Example]:
        """Of the training examples, the longest first."""
        return [
            self.example(n)
            for n in self.train[np.argsort(self.lengths[self.train], kind="stable")[::-1][:count]]
        ]

    @property
    def stop_ids(self) -> list[int]:
        terminator = self.template.terminator_id if self.template else None
        return sorted({*self.vocabulary.stop_ids, *([] if terminator is None else [terminator])})

    @property
    def fingerprint(self) -> str:
        """What a checkpoint knows the data by."""
        return _hash([[part.digest for part in self.parts], len(self.train), len(self.held_out)])


def prepare(spec: DataSpec, vocabulary: Vocabulary, uploads: Uploads, cache: Path | None = None) -> Prepared:
    root = cache or default_home() / "cache" / "tokens"
    settings = spec.model_dump(mode="json", include=set(DataSpec.model_fields) - _NOT_IN_CACHE_KEY)
    vocabulary = vocabulary.with_tokens(spec.new_tokens)
    lengths = settle_lengths(spec, vocabulary)
    parts: list[Part] = []
    for index, (dataset, reader) in enumerate(
        zip(spec.all_datasets(), record_readers(spec, uploads), strict=True)
    ):
        digest, name = reader.source.digest(), reader.source.name
        role = index < len(spec.training_datasets()), dataset.model_dump(mode="json", include={"columns"})
        key = _hash([digest, name, role, settings, lengths, vocabulary.digest()])
        tokens, from_cache = _tokens(root, key, reader, Encoder(spec, vocabulary))
        if any(part.name == name for part in parts):
            name = f"{name} ({index + 1})"
        parts.append(Part(name, tokens, digest, from_cache))
    return Prepared(spec, vocabulary, parts)


def _tokens(root: Path, key: str, reader: RecordReader, encoder: Encoder) -> tuple[Tokens, bool]:
    def sequences() -> Iterator[Sequence]:
        yield from encoder.sequences(reader)
        reader.finish()

    def summary() -> dict[str, Any]:
        forms = sorted(encoder.renderer.forms_used) if encoder.has_conversations else []
        return vars(reader.tally) | {"conversations": encoder.has_conversations, "forms": forms}

    return cached(root, key, sequences, summary)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
