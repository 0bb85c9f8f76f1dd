"""Deciding which answers run, and in which batches, within a limit on the key-value cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel

from loraworks.generation.adapters import SharedAdapter
from loraworks.generation.answer import Answer
from loraworks.generation.batches import Batch, ContinuousBatch, Row, StaticBatch
from loraworks.generation.prefixes import MIN_SHARED_TOKENS, PrefixCache, shared_length
from loraworks.generation.requests import LanguageModel, TokenRequest
from loraworks.generation.traits import Traits
from loraworks.models.base import unwrapped

MAX_ANSWERS = 64  # that run at once, unless the caller asks for another number
_MIN_PROMPT_TOKENS = 128
_ROOM_TO_GROW = 32  # tokens for each answer, so that one which is let in is not put out again at once
_MAX_PADDING = 8192  # tokens. Attending to more costs about as much as another forward pass.


@dataclass(frozen=True)
class _Group:
    """The rows of a batch that is about to start."""

    kind: type[ContinuousBatch | StaticBatch]
    model: PreTrainedModel
    traits: Traits
    is_open: bool  # to more rows
    rows: list[Row]

    @property
    def answers(self) -> list[Answer]:
        return [answer for row in self.rows for answer in row.answers]

    def row_with_same_prompt(self, other: "_Group") -> Row | None:
        """Return the row that computes all that a new group of one answer would."""
        if not self.kind is other.kind is ContinuousBatch:
            return None
        (answer,) = other.answers
        alike = (row for row in self.rows if row.answers[0].request.model is answer.request.model)
        return next((row for row in alike if row.answers[0].tokens == answer.tokens), None)

    def joined(self, other: "_Group") -> "_Group":
        if not (same := self.row_with_same_prompt(other)):
            return replace(self, rows=self.rows + other.rows)
        both = replace(same, answers=same.answers + other.answers)
        return replace(self, rows=[both if row is same else row for row in self.rows])

    def takes(self, other: "_Group") -> bool:
        """Say whether a new group of one row is better off in this one."""
        if not (self.is_open and other.is_open and (self.kind, self.model) == (other.kind, other.model)):
            return False
        if self.kind is StaticBatch:  # nothing can join it later, so it is worth any padding
            return True
        unread = [row.unread for row in self.rows + other.rows]
        return len(unread) * max(unread) <= 1.1 * sum(unread) + 32


def _padded_tokens(answers: Sequence[Answer]) -> int:
    return len(answers) * max((len(answer.tokens) for answer in answers), default=0)


def _cache_bytes(batches: Iterable[Batch | _Group], more_tokens: int = 0) -> int:
    return sum(
        (_padded_tokens(each.answers) + more_tokens * len(each.answers)) * each.traits.token_bytes
        for each in batches
    )


def cache_bytes_for(answers: int, tokens: int, token_bytes: int) -> int:
    """Return the `cache_bytes` in which this many answers run at once, each of `tokens` with its prompt."""
    return -(-answers * (tokens + _ROOM_TO_GROW) * token_bytes * 4 // 3)


class Scheduler:
    """The answers that wait, and the batches of those that run.

    Three quarters of `cache_bytes` are for running answers, and the rest is for the prefix cache. An answer
    that there is no room for waits, and keeps the tokens that it has. One answer may always run.
    """

    def __init__(self, cache_bytes: int, prompt_tokens: int, max_answers: int = MAX_ANSWERS) -> None:
        self._max_bytes, self.prefixes = cache_bytes * 3 // 4, PrefixCache(cache_bytes // 4)
        self._full_prompt_tokens, self._full_answers = prompt_tokens, max_answers
        self._max_answers = max_answers  # halved when memory runs out, and raised as answers end
        self._numbers = count()
        self._waiting: list[Answer] = []
        self._batches: list[Batch] = []
        self.adapters = WeakKeyDictionary[LanguageModel, SharedAdapter | None]()
        self._traits = WeakKeyDictionary[LanguageModel, Traits]()

    def add(self, request: TokenRequest) -> None:
        if request.model not in self._traits:
            self._traits[request.model] = Traits.of(request.model)
        self._waiting.append(Answer(request, next(self._numbers)))

    def cancel(self, request: TokenRequest) -> None:
        self._waiting = [answer for answer in self._waiting if answer.request is not request]
        self._remove([answer for answer in self._running() if answer.request is request])

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._batches)

    @property
    def prompt_tokens(self) -> int:
        """How many tokens of prompts one step reads, while the running answers wait."""
        return max(_MIN_PROMPT_TOKENS, self._full_prompt_tokens * self._max_answers // self._full_answers)

    def next_batches(self) -> list[Batch]:
        """Return the batches of the next step. Each must then have a forward pass, or be put back."""
        while len(running := self._running()) > 1 and _cache_bytes(self._batches) > self._max_bytes:
            self.put_back([max(running, key=lambda answer: answer.number)])
        self._merge_batches()
        self._start_batches()
        return list(self._batches)

    def finish(self, answer: Answer) -> None:
        self._remove([answer])
        self._max_answers = min(self._max_answers + 1, self._full_answers)

    def put_back(self, answers: list[Answer]) -> None:
        """Make running answers wait again. They lose their cache, and keep their place in the order."""
        self._remove(answers)
        self._waiting = sorted(self._waiting + answers, key=lambda answer: answer.number)

    def use_less_memory(self) -> bool:
        """Halve the number of answers that may run. Return False if nothing is left to give up."""
        running = len(self._running())
        was_least = running == self._max_answers == 1
        # If one answer is too long by itself, the others need not be held back for it.
        half = max(1, min(running, self._max_answers) // 2)
        self._max_answers = self._full_answers if was_least else half
        self.prefixes.clear()
        return not was_least

    def _running(self) -> list[Answer]:
        return [answer for batch in self._batches for answer in batch.answers]

    def _remove(self, answers: Sequence[Answer]) -> None:
        for batch in self._batches:
            for answer in answers:
                batch.remove(answer)
        self._batches = [batch for batch in self._batches if batch.answers]

    def _merge_batches(self) -> None:
        """Join the batches of one model that have read their prompts, and drop the rows that have ended."""
        room, merged = self._max_bytes - _cache_bytes(self._batches), list[list[ContinuousBatch]]()
        for batch in self._batches:
            if not isinstance(batch, ContinuousBatch) or batch.reads_prompts:
                continue
            for others in (each for each in merged if each[0].model is batch.model):
                theirs, own = [answer for other in others for answer in other.answers], batch.answers
                padding = _padded_tokens(theirs + own) - _padded_tokens(theirs) - _padded_tokens(own)
                if padding <= _MAX_PADDING and padding * batch.traits.token_bytes <= max(0, room):
                    room -= padding * batch.traits.token_bytes
                    others.append(batch)
                    break
            else:
                merged.append([batch])
        for parts in merged:
            if len(parts) > 1 or _needs_new_rows(parts[0]):
                rows = _by_adapter([row for part in parts for row in part.continued_rows()])
                self._batches = [batch for batch in self._batches if batch not in parts]
                self._batches.insert(0, ContinuousBatch(parts[0].model, parts[0].traits, rows))

    def _start_batches(self) -> None:
        """Let waiting answers in, the oldest first, while there is room."""
        running = len(self._running())
        places = self._max_answers - running
        if places < min(len(self._waiting), self._max_answers // 4):
            return  # joining copies the whole cache, so it is better done for several answers at once
        groups, unread = list[_Group](), 0
        for answer in self._waiting[: max(0, places)]:
            new, is_first = self._group_of(answer), not (running or groups)
            if not (group := next((each for each in groups if each.row_with_same_prompt(new)), None)):
                if self._can_share_later(new, groups):
                    continue
                group = next((each for each in groups if each.takes(new)), None)
                # A static batch cannot be joined, so it starts with more.
                unread += new.rows[0].unread // (8 if new.kind is StaticBatch else 1)
            with_it = [*(each for each in groups if each is not group), group.joined(new) if group else new]
            if not is_first and (
                (groups and unread > self.prompt_tokens)
                or _cache_bytes([*self._batches, *with_it], _ROOM_TO_GROW) > self._max_bytes
                or new.traits.keeps_state_itself
            ):
                break
            groups = with_it
            self._waiting.remove(answer)
        self._batches += [group.kind(group.model, group.traits, _by_adapter(group.rows)) for group in groups]

    def _group_of(self, answer: Answer) -> _Group:
        """Return the batch that an answer would start by itself."""
        request, length = answer.request, len(answer.tokens)
        model, traits = request.model, self._traits[request.model]
        is_short = len(request.prompt) + request.max_new_tokens <= traits.max_padded_length
        can_share = is_short and traits.can_be_padded and not answer.runs_alone
        if not (can_share and traits.rows_can_move):
            # An encoder-decoder's answers cannot be padded, so one that has begun goes on alone.
            is_open = can_share and length == len(request.prompt)
            return _Group(StaticBatch, unwrapped(model), traits, is_open, [Row([answer], unread=length)])
        adapter, cached = self.adapters.get(model), self.prefixes.find(model, answer.tokens)
        row = Row([answer], adapter, cached, length - (cached.end if cached else 0))
        return _Group(ContinuousBatch, adapter.base if adapter else unwrapped(model), traits, True, [row])

    def _can_share_later(self, new: _Group, groups: list[_Group]) -> bool:
        """Say whether a prompt that is about to be read has a prefix which is worth waiting for."""
        if new.kind is StaticBatch or new.traits.is_recurrent:
            return False
        (answer,) = new.answers
        worthwhile = len(answer.tokens) - new.rows[0].unread + MIN_SHARED_TOKENS
        reading = [b for b in self._batches if isinstance(b, ContinuousBatch) and b.reads_prompts]
        others = [other for each in reading for other in each.answers]
        others += [other for each in groups for other in each.answers]
        return any(
            other.request.model is answer.request.model
            and self.prefixes.can_hold(len(other.tokens) * new.traits.token_bytes)
            and shared_length(other.tokens, answer.tokens[:-1]) >= worthwhile
            for other in others
        )


def _needs_new_rows(batch: ContinuousBatch) -> bool:
    """A row that has ended is left to run for a while, because dropping it copies the whole cache."""
    answers = batch.answers
    return (
        any(len(row.answers) > 1 for row in batch.rows)
        or 8 * len(answers) <= 7 * len(batch.rows)
        or max(len(answer.tokens) for answer in answers) <= batch.width  # its longest row has ended
    )


def _by_adapter(rows: list[Row]) -> list[Row]:
    order = list(dict.fromkeys(row.adapter for row in rows))
    return sorted(rows, key=lambda row: order.index(row.adapter))
