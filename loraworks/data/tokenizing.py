"""Records to token sequences, with the tokens that are trained."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from loraworks.data.building import IGNORED
from loraworks.data.reading import RecordReader
from loraworks.data.records import Record
from loraworks.data.rendering import Rendered, Renderer, Span
from loraworks.data.rows import RowError
from loraworks.data.templates import ChatTemplate
from loraworks.errors import SpecError
from loraworks.models.vocabulary import Vocabulary
from loraworks.spec import DataSpec

_BATCH_CHARS = 2**18
_AUTO_LENGTH, _AUTO_BLOCK = 8192, 1024


class Sequence(NamedTuple):
    record: Record
    ids: list[int]
    spans: list[Span]  # of tokens
    block: int = 0
    truncated: bool = False

    @property
    def trained(self) -> int:
        """Nothing predicts the first token, so it does not count."""
        return sum(end - max(start, 1) for start, end in self.spans if end > max(start, 1))


def settle_lengths(spec: DataSpec, vocabulary: Vocabulary) -> tuple[int, int]:
    """`max_seq_length` and `block_size` as numbers."""
    context = vocabulary.context or 10**9
    for name in ("max_seq_length", "block_size"):
        if (value := getattr(spec, name)) != "auto" and value > context:
            raise SpecError(
                f"{name} is {value}, but the model takes at most {context} tokens. Lower it.", name
            )
    block = 0 if spec.block_size == "auto" else spec.block_size
    longest = max(block, min(context, _AUTO_LENGTH)) if spec.max_seq_length == "auto" else spec.max_seq_length
    if block > longest:
        raise SpecError(f"block_size is {block}, above max_seq_length, {longest}. Change one.", "block_size")
    return longest, block or min(longest, _AUTO_BLOCK)


class Encoder:
    """Encodes one dataset."""

    def __init__(self, spec: DataSpec, vocabulary: Vocabulary) -> None:
        self._spec, self._vocabulary = spec, vocabulary
        self._longest, self._block = settle_lengths(spec, vocabulary)
        self.has_conversations = False

    @cached_property
    def renderer(self) -> Renderer:
        """Made on first use, so that plain text trains on a model whose template is of no use."""
        self.has_conversations = True
        return Renderer(
            ChatTemplate(self._vocabulary.tokenizer, self._spec.chat_template), self._spec.train_on
        )

    @cached_property
    def _backend(self) -> Any:
        backend = Tokenizer.from_str(self._vocabulary.tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _text_frame(self) -> tuple[list[int], list[int]]:
        """The start token, if this tokenizer adds one to plain text, and the end token."""
        tokenizer = self._vocabulary.tokenizer
        first = self._backend.encode("a").ids[:1]
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return first if first == [tokenizer.bos_token_id] else [], eos

    def sequences(self, reader: RecordReader) -> Iterator[Sequence]:
        follows = False  # whether this text goes on from the one before
        for record, rendered, encodings in self._tokenized(reader):
            if record.text is not None:
                found = list(self._blocks(record, encodings[0].ids, follows))
            elif record.input_ids is not None:
                found = [self._given(record)]
            else:
                pairs = zip(rendered, encodings, strict=True)
                found = [Sequence(record, e.ids, _token_spans(e, r.spans)) for r, e in pairs]
            follows = record.continues
            try:
                kept, reason = self._within_limits(found)
            except RowError as error:
                reader.reject(record.place, error)
                continue
            if not kept:
                reader.tally.dropped[reason] += 1
            elif len(kept) < len(found):
                reader.tally.dropped_sequences[reason] += len(found) - len(kept)
            yield from kept

    def _tokenized(self, reader: RecordReader) -> Iterator[tuple[Record, list[Rendered], list[Any]]]:
        """The tokenizer works on one batch, outside the GIL, while the next is read and rendered."""

        def results(batch: list[tuple[Record, list[Rendered]]], work: Future[list[Any]]) -> Iterable[Any]:
            encodings = iter(work.result())
            return [(record, rendered, [next(encodings) for _ in rendered]) for record, rendered in batch]

        with ThreadPoolExecutor(1) as pool:
            waiting = None
            for batch in self._batches(reader):
                texts = [text for _, rendered in batch for text, _ in rendered]
                started = batch, pool.submit(self._backend.encode_batch, texts, add_special_tokens=False)
                if waiting:
                    yield from results(*waiting)
                waiting = started
            if waiting:
                yield from results(*waiting)

    def _batches(self, reader: RecordReader) -> Iterator[list[tuple[Record, list[Rendered]]]]:
        batch, size = [], 0
        for record in reader:
            try:
                rendered = self._render(record)
            except RowError as error:
                reader.reject(record.place, error)
                continue
            batch.append((record, rendered))
            size += 64 + sum(len(text) for text, _ in rendered) + len(record.input_ids or ())
            if size > _BATCH_CHARS:
                yield batch
                batch, size = [], 0
        yield batch

    def _render(self, record: Record) -> list[Rendered]:
        if record.messages is None:
            return [] if record.text is None else [Rendered(record.text, [])]
        if record.chosen is None or record.rejected is None:
            return self.renderer.render(record.messages, record.tools)
        return [
            rendered
            for side in (record.chosen, record.rejected)
            for rendered in self.renderer.render(record.messages + side, record.tools, len(record.messages))
        ]

    def _blocks(self, record: Record, ids: list[int], follows: bool) -> Iterator[Sequence]:
        start, end = self._text_frame
        ids = ids if follows or ids[:1] == start else start + ids
        ids = ids if record.continues or ids[-1:] == end else ids + end
        cuts = [*range(0, len(ids), self._block), len(ids)]
        if len(cuts) > 2 and cuts[-1] - cuts[-2] == 1:
            cuts[-2] -= 1  # a last token alone in its block would never be predicted
        for number in range(len(cuts) - 1):
            block = ids[cuts[number] : cuts[number + 1]]
            yield Sequence(record, block, [(0, len(block))], number)

    def _given(self, record: Record) -> Sequence:
        ids, labels = record.input_ids or [], record.labels or []
        tokenizer, start, end = self._vocabulary.tokenizer, 0, len(ids)
        # Padding that no mask marked. Where it doubles as end-of-text, one token of it is that.
        pad, is_end = tokenizer.pad_token_id, tokenizer.pad_token_id == tokenizer.eos_token_id
        while end > start and ids[end - 1] == pad and (not is_end or ids[end - 2 : end - 1] == [pad]):
            end -= 1
        while (
            start < end
            and ids[start] == pad
            and (pad != tokenizer.bos_token_id or ids[start + 1 : start + 2] == [pad])
        ):
            start += 1
        spans: list[Span] = []
        for position, label in enumerate(labels[start:end]):
            if label != IGNORED:
                spans.append(
                    (spans.pop()[0] if spans and spans[-1][1] == position else position, position + 1)
                )
        return Sequence(record, ids[start:end], spans)

    def _within_limits(self, found: list[Sequence]) -> tuple[list[Sequence], str]:
        """The sequences that stay, and why the others go."""
        kept, reason, longest, policy = [], "no trained token", self._longest, self._spec.overlong
        for sequence in found:
            if (highest := max(sequence.ids, default=0)) >= self._vocabulary.size:
                raise RowError(
                    f"it has the token id {highest}, outside the model's vocabulary of "
                    f"{self._vocabulary.size}."
                )
            if len(sequence.ids) > longest:
                if policy == "error":
                    raise RowError(
                        f"it has {len(sequence.ids)} tokens, above max_seq_length, {longest}. Raise that, "
                        "or set "
                        "overlong to truncate or drop."
                    )
                if policy == "drop":
                    reason = "longer than max_seq_length"
                    continue
                spans = [(start, min(end, longest)) for start, end in sequence.spans if start < longest]
                sequence = sequence._replace(ids=sequence.ids[:longest], spans=spans, truncated=True)
                reason = reason if sequence.trained else "no trained token within max_seq_length"
            if sequence.trained:
                kept.append(sequence)
        whole_or_nothing = found and found[0].record.chosen is not None
        return [] if whole_or_nothing and len(kept) < len(found) else kept, reason


def _token_spans(encoding: Any, spans: list[Span]) -> list[Span]:
    """The tokens that overlap each span. Bisecting saves building every token's offsets in Python."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    return [
        (
            bisect_right(tokens, start, key=lambda i: characters(i)[1]),
            bisect_left(tokens, end, key=lambda i: characters(i)[0]),
        )
        for start, end in spans
    ]
