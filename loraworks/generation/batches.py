"""Answers that go through a model together, one forward pass at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from loraworks.data.tokens.pictures import merged
from loraworks.generation.adapters import SharedAdapter
from loraworks.generation.answer import Answer
from loraworks.generation.cache import CacheRow, empty_cache, gather
from loraworks.generation.linear_layers import LinearLayers
from loraworks.generation.traits import Traits
from loraworks.models.base import unwrapped
from loraworks.models.picture_inputs import sees_pictures_whole, showing_padded
from loraworks.models.vision import embeddings_of


@dataclass(frozen=True)
class Row:
    """A row of a batch. It has several answers while they share a prompt, and none once they have ended."""

    answers: list[Answer]
    adapter: SharedAdapter | None = None  # to add to the batch's model
    cached: CacheRow | None = None  # the keys and values of its first tokens
    unread: int = 1  # how many of its tokens those leave


class Batch(ABC):
    def __init__(self, model: PreTrainedModel, traits: Traits, rows: Sequence[Row]) -> None:
        self.model, self.traits = model, traits
        self.rows = [Row(row.answers, row.adapter) for row in rows]
        self._linear_layers = LinearLayers(model, [row.adapter for row in rows])
        self._pictures = pictures = merged(answer.request.pictures for answer in self.answers)
        # Each row's own model embeds its pictures, since its adapter may be on the vision tower too.
        self._own_models = [unwrapped(row.answers[0].request.model) for row in rows] if pictures else []
        self._embeddings = cache(lambda model, key: embeddings_of(model, pictures[key]))

    def _showing_pictures(self, ids: np.ndarray, mask: np.ndarray, new: int) -> AbstractContextManager[Any]:
        if not self._pictures:
            return nullcontext()
        if not (ids[:, -new:] < 0).any():
            self._embeddings.cache_clear()
        return showing_padded(
            self.model,
            ids,
            mask,
            new,
            self._pictures,
            lambda row, key: self._embeddings(self._own_models[row], key),
        )

    @property
    def answers(self) -> list[Answer]:
        return [answer for row in self.rows for answer in row.answers]

    def remove(self, answer: Answer) -> None:
        for row in self.rows:
            if answer in row.answers:
                row.answers.remove(answer)

    @abstractmethod
    def forward(self, max_tokens: int) -> Tensor | None:
        """Return each row's next logits, [rows, vocabulary], or None if more of the prompts is to be read."""

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.model.device)

    def _last_tokens(self) -> np.ndarray:
        return np.array([row.answers[0].tokens[-1:] if row.answers else [0] for row in self.rows])

    def _accepted(self, **inputs: Any) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in self.traits.arguments}


def _padded(rows: Sequence[Sequence[int]], *, left: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the attention mask, each [rows, longest]."""
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        columns = slice(-len(row), None) if left else slice(len(row))
        ids[index, columns], mask[index, columns] = row, 1
    return ids, mask


def _positions(mask: np.ndarray) -> np.ndarray:
    return np.maximum(mask.cumsum(1) - 1, 0)


class ContinuousBatch(Batch):
    """A batch whose rows can come from other batches and from the prefix cache, and go on in another.

    Rows end in the same column. One that has fewer unread tokens than the others reads some cached ones
    again, since padding in its middle would shift a sliding window.
    """

    def __init__(self, model: PreTrainedModel, traits: Traits, rows: Sequence[Row]) -> None:
        super().__init__(model, traits, rows)
        ids, self._mask = _padded([row.answers[0].tokens for row in rows])
        self._ids, unread = ids, max(row.unread for row in rows)
        self._unread, self.width = ids[:, -unread:], ids.shape[1] - unread  # `width` columns are cached
        self._sources = [
            row.cached._replace(end=end)
            if row.cached and (end := row.cached.end + row.unread - unread) > 0
            else None
            for row in rows
        ]
        self._cache: Cache | None = None
        self.reads_prompts = unread > 1  # until it has given its first logits

    def cache_row(self, index: int) -> CacheRow:
        assert self._cache
        return CacheRow(self._cache, index, self.width)

    def continued_rows(self) -> list[Row]:
        """Return a row for each answer, with which another batch can take over."""
        return [
            Row([answer], row.adapter, self.cache_row(index))
            for index, row in enumerate(self.rows)
            for answer in row.answers
        ]

    def forward(self, max_tokens: int) -> Tensor | None:
        if self._cache is None:
            self._cache = gather(self._sources, self.width) if self.width else empty_cache(self.model.config)
            self._sources = []
        if not self._unread.size:
            self._unread = self._last_tokens()
            self._mask = np.pad(self._mask, ((0, 0), (0, 1)), constant_values=1)
            self._ids = np.hstack([self._ids, self._unread]) if self._pictures else self._ids
        # Not every recurrent layer can continue from its state with more than one token, and a picture
        # whose tokens see one another cannot be read in parts.
        at_once = self.traits.is_recurrent or (self._pictures and sees_pictures_whole(self.model))
        columns = self._unread.shape[1] if at_once else max(1, max_tokens // len(self.rows))
        ids, self._unread = self._unread[:, :columns], self._unread[:, columns:]
        self.width += ids.shape[1]
        mask = self._mask[:, : self.width]
        positions = self._tensor(_positions(mask)[:, -ids.shape[1] :])
        with (
            self._showing_pictures(self._ids[:, : self.width], mask, ids.shape[1]),
            self._linear_layers.applied(),
        ):
            output = self.model(
                input_ids=self._tensor(ids.clip(0)),
                attention_mask=self._tensor(mask),
                cache=self._cache,
                use_cache=True,
                **self._accepted(position_ids=positions, logits_to_keep=1),
            )
        self.reads_prompts = bool(self._unread.size)
        return None if self.reads_prompts else output.logits[:, -1]


class StaticBatch(Batch):
    """The plain fallback: rows start together on the model's own cache, as they do in `generate`."""

    def __init__(self, model: PreTrainedModel, traits: Traits, rows: Sequence[Row]) -> None:
        super().__init__(model, traits, rows)
        self._cache: Cache | None = None
        self._encoded: dict[str, Any] = {}
        self._ids = self._mask = np.zeros((len(rows), 0), np.int64)

    def forward(self, max_tokens: int) -> Tensor:
        model, is_first = self.model, not self._ids.size
        if is_first:
            self._start()
        else:
            self._ids = np.hstack([self._ids, self._last_tokens()])
            self._mask = np.hstack([self._mask, [[len(row.answers)] for row in self.rows]])
        given = self._encoded or {
            "attention_mask": self._tensor(self._mask),
            **self._accepted(position_ids=self._tensor(_positions(self._mask)), logits_to_keep=1),
        }
        inputs = model.prepare_inputs_for_generation(
            self._tensor(self._ids.clip(0)),
            next_sequence_length=None if self._cache is None else 1,
            cache=self._cache,
            is_first_iteration=is_first,
            use_cache=True,
            **given,
        )
        new = self._ids.shape[1] if self._cache is None else 1
        with self._showing_pictures(self._ids, self._mask, new), self._linear_layers.applied():
            output = model(**inputs, return_dict=True)
        self._cache = output.get("cache")
        return output.logits[:, -1]

    def _start(self) -> None:
        answers, model = self.answers, self.model
        if not model.config.is_encoder_decoder:
            self._ids, self._mask = _padded([answer.tokens for answer in answers])
            return
        ids, mask = map(self._tensor, _padded([answer.request.prompt for answer in answers], left=False))
        encoded = model.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True)
        self._encoded = {"encoder_outputs": encoded, "attention_mask": mask}
        settings = model.generation_config
        first = settings.decoder_start_token_id
        first = settings.bos_token_id if first is None else first
        self._ids, self._mask = _padded([[first, *answer.generated] for answer in answers])
