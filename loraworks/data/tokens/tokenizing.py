"""Records to token sequences, with the tokens that are trained."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from loraworks.data.readers.rows import RowError
from loraworks.data.records.reader import NO_LABEL, RecordReader
from loraworks.data.records.record import IGNORED, Message, Record, Tools
from loraworks.data.records.shapes.preference import EQUAL_SIDES
from loraworks.data.records.tool_context import ToolContext
from loraworks.data.rendering.renderer import Rendered, Renderer, Span
from loraworks.data.rendering.responses import ResponseFormat
from loraworks.data.rendering.source_target import SourceAndTarget, source_text
from loraworks.data.rendering.templates import ChatTemplate
from loraworks.data.rendering.token_spans import TrainedTokens, token_spans
from loraworks.data.tokens.picture_processor import PictureProcessor
from loraworks.data.tokens.pictures import NO_PICTURES, Picture, Pictures, before_picture, by_key
from loraworks.data.tokens.sequences import TokenSequence, joined, prompt_side, with_targets
from loraworks.data.tokens.text_pairs import PairJoiner
from loraworks.errors import DataError, SpecError
from loraworks.hub.vocabulary import Vocabulary
from loraworks.spec import DataSpec
from loraworks.spec.template_kwargs import TemplateKwargs

_BATCH_CHARS = 2**18
_PICTURE_CHARS = 2**14  # what a picture counts as, since its file may be held in memory
_AUTO_LENGTH, _AUTO_BLOCK = 8192, 1024


def resolve_lengths(spec: DataSpec, vocabulary: Vocabulary) -> tuple[int, int]:
    """Return `max_seq_length` and `block_size` as numbers."""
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


class Prompt(NamedTuple):
    """What a model reads before it answers."""

    ids: list[int]
    pictures: Pictures = NO_PICTURES


class _Text(NamedTuple):
    """A text that is ready to be tokenised, with the processor's text for each of its pictures."""

    rendered: Rendered
    pictures: list[Picture]


class RecordTokenizer:
    """Encodes one dataset."""

    def __init__(self, spec: DataSpec, vocabulary: Vocabulary, as_first_release: bool = False) -> None:
        self._spec, self._vocabulary, self._as_first_release = spec, vocabulary, as_first_release
        self._longest, self._block = resolve_lengths(spec, vocabulary)
        self._kind, self.has_conversations, self.has_pictures = vocabulary.architecture, False, False
        self._learns_tokens = self._kind != "encoder" and not (spec.heads and spec.next_token_weight == 0)
        with_prompts = spec.objective == "orpo" and spec.orpo_prompt_loss and spec.next_token_weight != 0
        self._trains_prompts_of_pairs = with_prompts and self._kind == "decoder"
        self.tool_context: ToolContext | None = None  # of the first record that has tools
        self._labels_words = any(head.level == "token" for head in spec.heads)
        self.processor = PictureProcessor(vocabulary, spec.max_image_pixels)

    @cached_property
    def renderer(self) -> Renderer:
        """Made on first use, so that plain text trains on a model whose template is of no use."""
        self.has_conversations = True
        spec = self._spec
        template = ChatTemplate(self._vocabulary.tokenizer, spec.chat_template, spec.chat_template_kwargs)
        return Renderer(template, spec.train_on, not self._as_first_release, lambda: self.processor.token)

    def response_format(self, chat: bool) -> ResponseFormat:
        """Return the markup of what the model generates after `prompt(messages, chat)`."""
        if chat and self._kind == "decoder":
            return self.renderer.template.response_format
        return ResponseFormat(self._vocabulary.tokenizer)

    @cached_property
    def _backend(self) -> Any:
        backend = Tokenizer.from_str(self._vocabulary.tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _trained_tokens(self) -> TrainedTokens:
        return TrainedTokens(self.renderer, self._backend)

    @cached_property
    def _text_frame(self) -> tuple[list[int], list[int]]:
        """Return the special tokens before and after a text. A decoder's text ends with its end token."""
        tokenizer, probe = self._vocabulary.tokenizer, self._backend.encode("a")
        if self._kind != "decoder":
            added = probe.special_tokens_mask
            return probe.ids[: added.index(0)], probe.ids[len(added) - added[::-1].index(0) :]
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return probe.ids[:1] if probe.ids[:1] == [tokenizer.bos_token_id] else [], eos

    @cached_property
    def _pair_joiner(self) -> PairJoiner:
        longest = self._longest if self._spec.overlong == "truncate" else None
        return PairJoiner(self._backend, self._text_frame, self._kind == "encoder", longest)

    def sequences(self, reader: RecordReader) -> Iterator[TokenSequence]:
        follows = False  # whether this text goes on from the one before
        markers = set()
        for record, texts, encodings in self._tokenized(reader):
            markers.add(record.chat_marker)
            self.tool_context = self.tool_context or ToolContext.of(record)
            try:
                found = self._found(record, texts, encodings, follows)
                kept, reason = self._within_limits(found)
            except RowError as error:
                reader.reject(record.place, error)
                continue
            finally:
                follows = record.continues
            if not kept:
                reader.stats.dropped[reason] += 1
            elif len(kept) < len(found) and record.chosen is None:
                reader.stats.dropped_sequences[reason] += len(found) - len(kept)
            yield from kept
        self._note_foreign_markers(reader, sorted(filter(None, markers)))

    def _note_foreign_markers(self, reader: RecordReader, markers: list[str]) -> None:
        """Point out the markers of rendered conversations that are not this model's own."""
        tokenizer = self._vocabulary.tokenizer
        for marker in markers:
            if marker not in tokenizer.get_added_vocab() and marker not in str(tokenizer.chat_template):
                reader.note(
                    f"{marker} is another model's marker. This model's chat template does not write it, so "
                    "the format that is trained is not the one that the model gets in a chat."
                )

    def encode(self, record: Record) -> list[TokenSequence]:
        """Tokenise one record, whether or not it has anything to learn. Raises `RowError`."""
        texts = self._texts(record)
        encodings = self._backend.encode_batch([t.rendered.text for t in texts], add_special_tokens=False)
        return [s for each in self._found(record, texts, encodings, False) if (s := self._fitted(each))]

    def prompt(
        self, messages: list[Message], chat: bool, tools: Tools = None, kwargs: TemplateKwargs | None = None
    ) -> Prompt:
        """Return what the model reads before it answers. Without `chat`, no template is used."""
        system = self._spec.system_prompt if chat or self._kind == "encoder_decoder" else None
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if any("pictures" in message for message in messages):
            self.processor.require_vision()
            rendered, pictures = self.processor.expanded(self.renderer.prompt(messages, tools, kwargs))
            ids = self._backend.encode(rendered.text, add_special_tokens=False).ids
            return Prompt(self.processor.marked(ids, pictures), by_key(pictures))
        if self._kind == "encoder_decoder":
            text, chat = source_text(messages), False
        elif chat:
            text = self.renderer.prompt(messages, tools, kwargs).text
        else:
            text = "\n\n".join(message["content"] for message in messages)
        return Prompt(self._vocabulary.tokenizer(text, add_special_tokens=not chat)["input_ids"])

    def _found(
        self, record: Record, texts: list[_Text], encodings: list[Any], follows: bool
    ) -> list[TokenSequence]:
        found = self._sequences_of(record, [text.rendered for text in texts], encodings, follows)
        for index, (_, pictures) in enumerate(texts):
            if pictures:  # a conversation has one sequence for each text
                ids = self.processor.marked(found[index].ids, pictures)
                found[index] = found[index]._replace(ids=ids, pictures=by_key(pictures))
        return found

    def _sequences_of(
        self, record: Record, rendered: list[Rendered], encodings: list[Any], follows: bool
    ) -> list[TokenSequence]:
        if record.item is not None:
            extras = {"item": record.item, "place": record.place, "tools": record.tools}
            return [TokenSequence(record, encodings[0].ids, [], extras=extras)]
        if record.trained_spans is not None:
            spans = token_spans(encodings[0], record.trained_spans)
            found = [with_targets(TokenSequence(record, encodings[0].ids, spans), self._spec.heads, [])]
        elif record.text_pair is not None:
            ids, truncated = self._pair_joiner.join(encodings[0].ids, encodings[1].ids)
            pair = TokenSequence(record, ids, [(0, len(ids))], truncated=truncated)
            found = [with_targets(pair, self._spec.heads, [])]
        elif record.text is not None and not self._spec.heads:
            return list(self._blocks(record, encodings[0].ids, follows))
        elif record.text is not None:
            start, end = self._text_frame
            start = [] if encodings[0].ids[:1] == start else start
            ids = start + encodings[0].ids + end
            word_spans = [w.span() for w in re.finditer(r"\S+", record.text)] if self._labels_words else []
            words = [len(start) + last - 1 for _, last in token_spans(encodings[0], word_spans)]
            found = [with_targets(TokenSequence(record, ids, [(0, len(ids))]), self._spec.heads, words)]
        elif record.input_ids is not None:
            found = [self._given(record)]
        elif self._kind == "encoder_decoder":
            start, end = self._text_frame
            found = [
                TokenSequence(
                    record,
                    start + source.ids + end + target.ids + end,
                    [(cut, cut + len(target) + len(end))],
                    side=r.side,
                )
                for r, source, target in zip(rendered[::2], encodings[::2], encodings[1::2], strict=True)
                if (cut := len(start) + len(source) + len(end))
            ]
        else:
            pairs = zip(rendered, encodings, strict=True)
            found = [TokenSequence(record, *self._trained_tokens.find(r, e), side=r.side) for r, e in pairs]
            found[-1:] = [with_targets(last, self._spec.heads, None) for last in found[-1:]]
        if record.label is not None:
            return [sequence._replace(extras={"label": record.label}) for sequence in found]
        return (
            found
            if self._learns_tokens or record.chosen
            else [sequence._replace(spans=[]) for sequence in found]
        )

    def _tokenized(self, reader: RecordReader) -> Iterator[tuple[Record, list[_Text], list[Any]]]:
        """Yield records with their encodings. One batch is tokenised while the next is read and rendered."""

        def results(batch: list[tuple[Record, list[_Text]]], work: Future[list[Any]]) -> Iterable[Any]:
            encodings = iter(work.result())
            return [(record, texts, [next(encodings) for _ in texts]) for record, texts in batch]

        with ThreadPoolExecutor(1) as pool:
            waiting = None
            for batch in self._batches(reader):
                texts = [each.rendered.text for _, own in batch for each in own]
                # The tokenizer is faster if it need not say which characters each token came from.
                with_offsets = self._labels_words or any(
                    record.messages is not None or record.trained_spans is not None for record, _ in batch
                )
                encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
                started = batch, pool.submit(encode, texts, add_special_tokens=False)
                if waiting:
                    yield from results(*waiting)
                waiting = started
            if waiting:
                yield from results(*waiting)

    def _batches(self, reader: RecordReader) -> Iterator[list[tuple[Record, list[_Text]]]]:
        batch, size = [], 0
        for record in reader:
            try:
                texts = self._texts(record)
            except RowError as error:
                reader.reject(record.place, error)
                continue
            batch.append((record, texts))
            size += 64 + len(record.input_ids or ())
            size += sum(len(rendered.text) + _PICTURE_CHARS * len(pictures) for rendered, pictures in texts)
            if size > _BATCH_CHARS:
                yield batch
                batch, size = [], 0
        yield batch

    def _texts(self, record: Record) -> list[_Text]:
        if not record.pictures():
            return [_Text(rendered, []) for rendered in self._render(record)]
        self.processor.require_vision()
        self.has_pictures = True
        return [_Text(*self.processor.expanded(rendered)) for rendered in self._render(record)]

    def _render(self, record: Record) -> list[Rendered]:
        self._check_kind(record)
        if record.messages is None:
            return [] if record.text is None else [Rendered(text, []) for text in record.texts()]
        renderer = SourceAndTarget(self._spec.train_on) if self._kind == "encoder_decoder" else self.renderer
        tools, kwargs = record.tools, record.chat_template_kwargs
        if record.item is not None:
            return [self.renderer.prompt(record.messages, tools, kwargs)]
        if record.chosen is None or record.rejected is None:
            # A label is about the last answer, so any earlier ones are only context.
            first = 0 if record.label is None else record.last_answer()
            found = renderer.render(record.messages, tools, first, kwargs)
            return found or (
                [self.renderer.prompt(record.messages, tools, kwargs)] if self._spec.heads else []
            )
        return [
            rendered._replace(side=sign)
            for side, sign in ((record.chosen, 1), (record.rejected, -1))
            for rendered in renderer.render(record.messages + side, tools, len(record.messages), kwargs)
        ]

    def _check_kind(self, record: Record) -> None:
        if self._kind == "encoder" and record.messages is not None:
            problem = (
                "is a conversation, but the base model is an encoder, which reads a text. Set columns.text"
            )
        elif self._kind == "encoder_decoder" and record.messages is None:
            problem = (
                "has no prompt and answer, which an encoder-decoder model learns from. Set columns.prompt "
                "and columns.completion"
            )
        else:
            return
        raise DataError(f"{record.place or 'The input'} {problem}, or use a decoder.", "columns")

    def _blocks(self, record: Record, ids: list[int], follows: bool) -> Iterator[TokenSequence]:
        start, end = self._text_frame
        ids = ids if follows or ids[:1] == start else start + ids
        # A chat template may put a line break after its last terminator.
        eos = record.chat_marker and self._vocabulary.tokenizer.eos_token
        is_closed = eos and (record.text or "").rstrip().endswith(eos)
        ids = ids if record.continues or is_closed or ids[-1:] == end else ids + end
        cuts = [*range(0, len(ids), self._block), len(ids)]
        if len(cuts) > 2 and cuts[-1] - cuts[-2] == 1:
            cuts[-2] -= 1  # a last token alone in its block would never be predicted
        for number in range(len(cuts) - 1):
            block = ids[cuts[number] : cuts[number + 1]]
            yield TokenSequence(record, block, [(0, len(block))], number)

    def _given(self, record: Record) -> TokenSequence:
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
        positions = list(range(-start, len(ids) - start))
        return with_targets(TokenSequence(record, ids[start:end], spans), self._spec.heads, positions)

    def _within_limits(self, found: list[TokenSequence]) -> tuple[list[TokenSequence], str]:
        """Return the sequences that are kept, and the reason why the others are dropped."""
        if found and found[0].record.item is not None:
            return self._with_room_to_answer(found[0])
        kept, reason = [], NO_LABEL if self._spec.heads else "no trained token"
        for sequence in found:
            if not (fitted := self._fitted(sequence)):
                reason = "longer than max_seq_length"
            elif fitted.trained or fitted.extras.get("targets"):
                kept.append(fitted)
            elif fitted.truncated:
                reason = "no trained token within max_seq_length"
        if not found or found[0].record.chosen is None:
            return kept, reason
        whole = len(kept) == len(found) and {sequence.side for sequence in kept} == {1, -1}
        chosen, rejected = ([s.ids for s in kept if s.side == side] for side in (1, -1))
        if whole and chosen == rejected and not self._as_first_release:
            return [], EQUAL_SIDES + (" within max_seq_length" if any(s.truncated for s in kept) else "")
        if whole and self._trains_prompts_of_pairs and kept[0].spans[0][0] > 1:
            kept.insert(0, prompt_side(kept[0]))
        return [joined(kept)] if whole else [], reason

    def _with_room_to_answer(self, prompt: TokenSequence) -> tuple[list[TokenSequence], str]:
        """A prompt is never cut, since it would lose its question or the start of the model's turn."""
        if len(prompt.ids) >= self._longest and self._spec.overlong == "error":
            raise RowError(
                f"its prompt has {len(prompt.ids)} tokens, which leaves no room for an answer within "
                f"max_seq_length, {self._longest}. Raise that, or set overlong to drop."
            )
        fits = len(prompt.ids) < self._longest and self._fitted(prompt)
        return [prompt] if fits else [], "no room for an answer within max_seq_length"

    def _fitted(self, sequence: TokenSequence) -> TokenSequence | None:
        """Truncate a sequence to `max_seq_length`, or return None if overlong rows are to be dropped."""
        longest, policy = self._longest, self._spec.overlong
        if (highest := max(sequence.ids, default=0)) >= self._vocabulary.size:
            raise RowError(
                f"it has the token id {highest}, outside the model's vocabulary of {self._vocabulary.size}."
            )
        # The limit is for each of an encoder-decoder's sides.
        source = sequence.spans[0][0] if self._kind == "encoder_decoder" else 0
        if (length := max(source, len(sequence.ids) - source)) <= longest:
            return sequence
        if policy == "error":
            raise RowError(
                f"it has {length} tokens, above max_seq_length, {longest}. Raise that, or set overlong to "
                "truncate or drop."
            )
        if policy == "drop":
            return None
        if sequence.pictures:
            return sequence.without(before_picture(sequence.ids, longest), len(sequence.ids))
        # What an encoder reads keeps its closing token.
        ending = len(self._text_frame[1]) if self._kind != "decoder" else 0
        if source > longest:
            sequence, source = sequence.without(longest - ending, source - ending), longest
        ending *= self._kind == "encoder"
        return sequence.without(source + longest - ending, len(sequence.ids) - ending)
