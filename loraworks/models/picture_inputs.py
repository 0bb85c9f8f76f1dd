"""Showing pictures to a language model during one forward pass.

The pass gets 0 in place of each picture token's id. A hook on the language model's stack of layers then does
what the whole model would do with `pixel_values`, so padded, packed and cached passes all work alike.
tests/vision/test_families.py compares each with plain transformers.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.pictures import Pictures, keys_and_places, merged, position_offsets, runs
from loraworks.devices.transfers import to_device
from loraworks.hub.families import family_of
from loraworks.models.multimodal import text_stack
from loraworks.models.vision import Embeddings, embeddings_of

Embed = Callable[[int, int], Embeddings]  # of a row of the batch, and a picture's key


def sees_pictures_whole(base: PreTrainedModel) -> bool:
    """Say whether a picture's tokens attend to one another in both directions."""
    return bool((vision := family_of(base.config).vision) and vision.bidirectional)


def _has_grid(base: PreTrainedModel) -> bool:
    return bool((vision := family_of(base.config).vision) and vision.grid)


def embedder(base: PreTrainedModel, pictures: Pictures) -> Embed:
    """Return a function that embeds each picture once, however many rows show it."""
    once = cache(lambda key: embeddings_of(base, pictures[key]))
    return lambda row, key: once(key)


def showing_padded(
    base: PreTrainedModel, ids: np.ndarray, mask: np.ndarray, new: int, pictures: Pictures, embed: Embed
) -> AbstractContextManager[Any]:
    """`ids` and `mask` are [rows, columns]. The pass reads the last `new` columns, after a cache."""
    positions = None
    if _has_grid(base):
        offsets = np.stack([position_offsets(row, pictures) for row in ids], 1)
        positions = _with_offsets(np.maximum(mask.cumsum(1) - 1, 0), offsets)[..., -new:]
    blocks = None
    if sees_pictures_whole(base) and (ids[:, -new:] < 0).any():
        starts = np.diff(ids < 0, prepend=False) & (ids < 0)
        blocks = mask, np.where(ids < 0, starts.cumsum(1) - 1, -1)
    return _showing(base, ids[:, -new:], embed, positions, blocks)


def showing_packed(
    base: PreTrainedModel, sequences: Sequence[Example], rows: Sequence[np.ndarray]
) -> AbstractContextManager[Any]:
    """`rows` has the packed row of each sequence's tokens."""
    if not (pictures := merged(sequence.pictures for sequence in sequences)):
        return nullcontext()
    length, has_grid = max(int(own.max()) for own in rows) + 1, _has_grid(base)
    ids, positions = np.zeros(length, np.int64), np.zeros((4, length), np.int64)
    for sequence, own in zip(sequences, rows, strict=True):
        ids[own] = sequence.ids
        if has_grid:
            positions[:, own] = _with_offsets(np.arange(len(own)), position_offsets(sequence.ids, pictures))
    return _showing(base, ids[None], embedder(base, pictures), positions[:, None] if has_grid else None, None)


def _with_offsets(indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return Qwen's `position_ids`: each token's index, and then its time, row and column."""
    return np.concatenate([indices[None], indices + offsets])


def _showing(
    base: PreTrainedModel,
    ids: np.ndarray,
    embed: Embed,
    positions: np.ndarray | None,
    blocks: tuple[np.ndarray, np.ndarray] | None,
) -> AbstractContextManager[Any]:
    shown = [each for row, own in enumerate(ids) for each in _embeddings_of_row(row, own, embed)]
    if not shown and positions is None:
        return nullcontext()
    device, embeddings = base.device, [torch.cat(parts) for parts in zip(*shown, strict=True)]

    def with_pictures(stack: Any, args: tuple[Any, ...], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        changed: dict[str, Any] = (
            {} if positions is None else {"position_ids": to_device(positions.copy(), device)}
        )
        if embeddings:
            text = given.get("inputs_embeds")
            text = stack.get_input_embeddings()(given["input_ids"]) if text is None else text
            places = to_device(np.flatnonzero(ids < 0), device)
            both = text.flatten(0, 1).index_copy(0, places, embeddings[0].to(text.dtype)).view_as(text)
            changed |= {"input_ids": None, "inputs_embeds": both}
        if embeddings[1:]:
            changed |= {
                "visual_pos_masks": to_device(ids < 0, device),
                "deepstack_visual_embeds": embeddings[1:],
            }
        if blocks:
            changed["attention_mask"] = _gemma_masks(stack, given | changed, *blocks)
        return args, given | changed

    return text_stack(base).register_forward_pre_hook(with_pictures, with_kwargs=True)


def _embeddings_of_row(row: int, ids: np.ndarray, embed: Embed) -> list[Embeddings]:
    found = []
    for start, end in runs(ids):
        keys, places = keys_and_places(ids[start:end])
        # In a packed row, the rest of a picture may follow straight after another sequence's.
        cuts = np.flatnonzero(np.diff(ids[start:end]) != -1) + 1
        for key, own in zip(keys[[0, *cuts]].tolist(), np.split(places, cuts), strict=True):
            found.append([each[own[0] : own[-1] + 1] for each in embed(row, key)])
    return found


def _gemma_masks(stack: Any, given: dict[str, Any], mask: np.ndarray, blocks: np.ndarray) -> Any:
    from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model

    embeddings = given["inputs_embeds"]
    return create_masks_for_vision_model(
        stack.config,
        embeddings,
        to_device(mask.astype(np.int64), embeddings.device),
        given.get("cache"),
        given.get("position_ids"),
        to_device(blocks, embeddings.device),
    )
