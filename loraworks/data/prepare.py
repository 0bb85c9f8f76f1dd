"""A spec's data, tokenised and split: what a job trains and evaluates on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from loraworks.data.readers.sources import Uploads
from loraworks.data.records.checks import resolve_objective
from loraworks.data.records.feedback import BAD, GOOD, has_stray_labels, label_counts, refuse_equal_labels
from loraworks.data.records.inferred_head import note_on_inferred_head, with_inferred_head
from loraworks.data.records.labels import resolve_heads
from loraworks.data.records.pictures import are_unchanged
from loraworks.data.records.reader import RecordReader, record_readers
from loraworks.data.records.record import IGNORED
from loraworks.data.records.tool_context import ToolContext
from loraworks.data.rendering.renderer import TemplateDropsPictures
from loraworks.data.rendering.templates import ChatTemplate
from loraworks.data.sampling.held_out import held_out_mask, stratified_mask
from loraworks.data.sampling.order import ExampleOrder
from loraworks.data.tokens.cache import Tokens, cached
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.picture_processor import PictureProcessor, with_processors_template
from loraworks.data.tokens.pictures import Picture, by_key
from loraworks.data.tokens.sequences import TokenSequence
from loraworks.data.tokens.tokenizing import RecordTokenizer, resolve_lengths
from loraworks.errors import DataError, ModelError
from loraworks.hub.vocabulary import Vocabulary
from loraworks.spec import DataSpec, Spec, Tag
from loraworks.spec.objectives import OBJECTIVES, Rows
from loraworks.spec.paths import data_cache
from loraworks.spec.template_names import refuse_template_name


@dataclass(frozen=True)
class PreparedDataset:
    name: str
    tokens: Tokens
    digest: str
    from_cache: bool


class PreparedData:
    """Sequences are numbered through all the parts, the held-out dataset's last."""

    def __init__(
        self, spec: DataSpec, vocabulary: Vocabulary, parts: list[PreparedDataset], stratified: bool
    ) -> None:
        self.spec, self.vocabulary, self.parts = spec, vocabulary, parts
        self.notes: list[str] = []  # on held-out labels, and on the settings that were inferred from the data
        self.stratified = stratified and not spec.eval_dataset()
        self.starts = np.cumsum([0, *(len(part.tokens) for part in parts)])
        self.lengths, self.trained = self.column("length"), self.column("trained")
        self.patches = self.column("patches")  # of each sequence's pictures
        self.processor = PictureProcessor(vocabulary, spec.max_image_pixels)
        end = int(self.starts[len(spec.training_datasets())])
        if spec.eval_dataset():
            self.train, self.held_out = np.arange(end), np.arange(end, self.starts[-1])
        else:
            keys = self.column("key")
            held = stratified_mask(keys, spec, self.example) if stratified else held_out_mask(keys, spec)
            self.train, self.held_out = np.flatnonzero(~held), np.flatnonzero(held)

        summaries = [part.tokens.summary for part in parts]
        self.fallbacks_used = sorted({name for summary in summaries for name in summary["fallbacks"]})
        contexts = filter(None, (summary.get("tool_context") for summary in summaries))
        self.tool_context = next((ToolContext(**context) for context in contexts), None)
        chat = any(summary["conversations"] for summary in summaries)
        self.template = (
            ChatTemplate(vocabulary.tokenizer, spec.chat_template, spec.chat_template_kwargs)
            if chat
            else None
        )
        tallies, count = [(part.name, part.tokens.summary) for part in parts], len(spec.training_datasets())
        self.objective = resolve_objective(spec, tallies)
        self.heads = resolve_heads(spec.heads, tallies[:count], tallies[count:])
        for (name, stats), head in product(tallies[count:], self.heads):
            self.notes += head.notes_on_unseen_labels(name, stats["labels"].get(head.head.name, {}))
        self.label_counts = label_counts(tallies[:count])  # of KTO's labels
        self.has_labels = OBJECTIVES[self.objective].rows is Rows.LABELLED
        self.has_prompts = OBJECTIVES[self.objective].rows is Rows.PROMPTS
        if self.has_prompts:
            self.notes.append(
                "Each row is read as a prompt. Only the answers that are sampled for it are trained."
            )
        if self.has_labels:
            refuse_equal_labels(tallies[:count])
        if self.has_labels and not spec.asks_for_labels():
            self.notes.append(
                f"{self.label_counts[GOOD]:,} answer(s) are labelled true and {self.label_counts[BAD]:,} "
                "false, so they are trained with KTO. To imitate the good ones instead, set columns.train_if "
                "to the label's column."
            )

    def applied_to(self, spec: Spec) -> Spec:
        """Return the spec with the settings that may have been inferred from the data."""
        inferred = {"heads": self.spec.heads, "columns": self.spec.columns, "objective": self.objective}
        return spec.model_copy(update=inferred)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.tokens.index[name] for part in self.parts])

    def part_of(self, numbers: Any) -> Any:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def example(self, number: int) -> Example:
        part = self.part_of(number)
        tokens = self.parts[part].tokens
        ids, trained, extras, pictures = tokens.read(number - self.starts[part], self.processor.process)
        return Example(int(number), ids, np.where(trained, ids, IGNORED), extras, by_key(pictures))

    @property
    def has_pictures(self) -> bool:
        return bool(self.patches.any())

    def pictures(self, numbers: Iterable[int]) -> Iterator[Picture]:
        """Yield the pictures of the numbered examples."""
        for number in filter(self.patches.__getitem__, numbers):
            yield from self.example(number).pictures.values()

    def to_check(self) -> list[Example]:
        """Return the examples that the fast path is checked on. If any has pictures, one of these has."""
        numbers = np.flatnonzero(self.patches)
        smallest = numbers[np.argsort(self.patches[numbers], kind="stable")[:1]]
        longest = self.longest(2)
        return [longest[0], *map(self.example, smallest), *longest[1:]]

    def origin_of(self, number: int) -> tuple[str, int]:
        """Return the name of an example's dataset, and its row there, counted from 0."""
        part = self.part_of(number)
        return self.parts[part].name, int(self.parts[part].tokens.index["row"][number - self.starts[part]])

    def longest(self, count: int, with_patches: bool = False) -> list[Example]:
        """Return the `count` longest training examples, the longest first. Patches may count as tokens."""
        lengths = (self.lengths + self.patches * with_patches)[self.train]
        return [self.example(n) for n in self.train[np.argsort(lengths, kind="stable")[::-1][:count]]]

    def order(self, spec: Spec) -> ExampleOrder:
        """Return the order in which a run with this spec sees the training examples."""
        count = len(spec.training_datasets())
        parts = np.split(self.train, np.searchsorted(self.train, self.starts[1:count]))
        if spec.batch_tokens:
            weights = [d.weight or len(p) for d, p in zip(spec.training_datasets(), parts, strict=True)]
            means = [(self.lengths[p].mean(), w) for p, w in zip(parts, weights, strict=True) if len(p)]
            length = sum(mean * weight for mean, weight in means) / sum(weight for _, weight in means)
            spec = spec.model_copy(update={"batch_size": max(1, round(spec.batch_tokens / length))})
        if not spec.curriculum:
            return ExampleOrder(spec, parts)
        difficulty = self.column("difficulty") if spec.curriculum.difficulty_column else self.lengths
        return ExampleOrder(spec, parts, difficulty)

    @property
    def stop_ids(self) -> list[int]:
        terminator = self.template.terminator_id if self.template else None
        return sorted({*self.vocabulary.stop_ids, *([] if terminator is None else [terminator])})

    @property
    def fingerprint(self) -> str:
        """A hash of the data, by which a resumed run checks that its data is unchanged.

        It equals the first release's hash, unless alignment has changed a turn, KTO's labels are read, the
        split is stratified or there are pictures.
        """
        mark = ["realigned"] if any(part.tokens.summary.get("realigned") for part in self.parts) else []
        mark += ["labelled"] if self.has_labels else []
        mark += ["stratified"] if self.stratified else []
        mark += [part.tokens.summary["picture_digest"] for part in self.parts] * self.has_pictures
        return _hash([[part.digest for part in self.parts], len(self.train), len(self.held_out), *mark])


def prepare(
    spec: DataSpec,
    vocabulary: Vocabulary,
    uploads: Uploads,
    cache: Path | None = None,
    resumed: str | None = None,
) -> PreparedData:
    """Tokenise and split the data. `resumed` is the data's fingerprint in the checkpoint to go on from.

    The first release did not align turns with their inference prompts, drop preference pairs with equal
    sides, read labels or ask about unused fields. A run that it began goes on in the same way, because the
    checkpoint's held-out losses and DPO's reference apply only to those sequences.
    """
    if vocabulary.architecture == "encoder" and not spec.heads:
        inferred = with_inferred_head(spec, spec.training_datasets()[0], uploads)
        data = prepare(inferred, vocabulary, uploads, cache, resumed)
        data.notes.append(note_on_inferred_head(spec, inferred))
        return data

    def as_it_began() -> PreparedData | None:
        with suppress(DataError):
            earlier = _prepare(spec, vocabulary, uploads, cache, as_first_release=True)
            return earlier if earlier.fingerprint == resumed else None
        return None

    try:
        data = _prepare(spec, vocabulary, uploads, cache, as_first_release=False)
    except TemplateDropsPictures:
        if spec.chat_template or (other := with_processors_template(vocabulary)) is vocabulary:
            raise
        return prepare(spec, other, uploads, cache, resumed)
    except (DataError, ModelError):
        if resumed and (earlier := as_it_began()):
            return earlier
        raise
    if resumed and spec.heads and data.fingerprint != resumed:  # a run keeps the split that it began with
        resplit = PreparedData(spec, data.vocabulary, data.parts, stratified=not data.stratified)
        data = resplit if resplit.fingerprint == resumed else data
    if resumed and (data.template or data.has_labels) and data.fingerprint != resumed:
        return as_it_began() or data
    return data


def _prepare(
    spec: DataSpec, vocabulary: Vocabulary, uploads: Uploads, cache: Path | None, as_first_release: bool
) -> PreparedData:
    refuse_template_name(spec.chat_template)
    root = cache or data_cache() / "tokens"
    settings = spec.model_dump(
        mode="json", include=set(DataSpec.model_fields) - set(DataSpec.fields_with(Tag.NOT_IN_CACHE_KEY))
    )
    settings["objective"] = spec.requested_objective()  # a teacher stops labels from being read
    vocabulary = vocabulary.with_tokens(spec.new_tokens)
    lengths = resolve_lengths(spec, vocabulary)
    shared_key = [settings, spec.scores_choices(), lengths, vocabulary.digest(), as_first_release]
    shared_key += [["prompts", *spec.graded_columns()]] if spec.reads_prompts() else []
    parts: list[PreparedDataset] = []
    for index, (dataset, reader) in enumerate(
        zip(spec.all_datasets(), record_readers(spec, uploads), strict=True)
    ):
        reader.as_first_release = as_first_release
        digest, name = reader.source.digest(), reader.source.name
        role = index < len(spec.training_datasets()), dataset.model_dump(mode="json", include={"columns"})
        key = _hash([digest, name, role, reader.picture_files.are_outside_digest, *shared_key])
        tokens, from_cache = _tokens(root, key, reader, RecordTokenizer(spec, vocabulary, as_first_release))
        if any(part.name == name for part in parts):
            name = f"{name} ({index + 1})"
        parts.append(PreparedDataset(name, tokens, digest, from_cache))
    if has_stray_labels(spec, [(part.name, part.tokens.summary) for part in parts]):
        return _prepare(
            spec.model_copy(update={"objective": "sft"}), vocabulary, uploads, cache, as_first_release
        )
    return PreparedData(spec, vocabulary, parts, stratified=spec.fits_heads() and not as_first_release)


def _tokens(root: Path, key: str, reader: RecordReader, encoder: RecordTokenizer) -> tuple[Tokens, bool]:
    def sequences() -> Iterator[TokenSequence]:
        yield from encoder.sequences(reader)
        reader.finish()

    def summary() -> dict[str, Any]:
        renderer = encoder.renderer if encoder.has_conversations else None
        return vars(reader.stats) | {
            "conversations": encoder.has_conversations,
            "tool_context": encoder.tool_context and asdict(encoder.tool_context),
            "fallbacks": sorted(renderer.fallbacks_used) if renderer else [],
            "realigned": bool(renderer and renderer.realigned),
            "differences": renderer.differences.notes() if renderer else [],
            "named_files": reader.pictures.digests if reader.picture_files.are_outside_digest else {},
            "processor": encoder.processor.digest() if encoder.has_pictures else None,
        }

    def is_current(stored: dict[str, Any]) -> bool:
        """Only the rows say which pictures they name, so the key cannot cover those."""
        is_same_processor = not stored["processor"] or stored["processor"] == encoder.processor.digest()
        return is_same_processor and are_unchanged(reader.picture_files, stored["named_files"])

    return cached(root, key, sequences, summary, is_current)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
