"""Next-token prediction on a causal language model with a LoRA adapter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loraworks.data.building import IGNORED
from loraworks.data.prepare import Example, Prepared
from loraworks.fast.check import Choice, choose_path
from loraworks.fast.path import FastPath, PlainPath
from loraworks.models.adapter import attach_adapter, never_learnt, unadapted_experts
from loraworks.models.base import set_checkpointing
from loraworks.models.dropout import CurrentPass, seed_dropout
from loraworks.ranks.group import Ranks
from loraworks.spec import Spec

_TERM = "next_token"


class CausalLanguageModelling:
    def __init__(self, spec: Spec, data: Prepared, base: Any, dtype: torch.dtype) -> None:
        self._spec, self.data, self.dtype = spec, data, dtype
        self.notes: list[str] = []
        self.model = attach_adapter(spec, base, self._token_rows(base))
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.weights = {_TERM: 1.0}
        self.most_tokens = 1 if _rotary_depends_on_batch(base.config, int(data.lengths.max())) else math.inf
        if unadapted_experts(self.model):
            self.notes.append("The model's fused expert weights have no adapter, and are not trained.")
        if self.most_tokens == 1:
            self.notes.append(
                "The model's rotary scaling depends on a pass's longest example, so each goes alone."
            )

        self._current = CurrentPass(spec.seed)
        seed_dropout(self.model, spec.dropout, self._current)
        self._plain = PlainPath(self.model, self._current, dtype)
        self._path: PlainPath | FastPath = self._plain

    def _token_rows(self, base: Any) -> list[int]:
        template = self.data.template
        if not template or template.terminator_id is None:
            return []
        if not never_learnt(base, self.data.vocabulary, template.terminator_id):
            return []
        self.notes.append(
            f"The base model never learnt {template.terminator}, which ends each answer, so that token's "
            "embedding is trained with the adapter."
        )
        return [template.terminator_id]

    def choose_path(self) -> Choice:
        if not self._spec.fast_path:
            return Choice(False, "fast_path is false.")
        self._path, choice = choose_path(self._plain, self._current, self.longest(2), self.dtype)
        return choice

    def agree_on_path(self, choice: Choice, ranks: Ranks) -> Choice:
        """Devices of different kinds round differently, and ranks must all take one path."""
        choice = min(ranks.gather(choice), key=lambda each: each.used)
        if not choice.used and self._path is not self._plain:
            self._path = self._plain
            self._plain.activate()
        if choice.used and self._spec.dropout:
            self.notes.append(
                "dropout gives each example its own activations, so shared prefixes are not computed once."
            )
        return choice

    def plain_model(self) -> Any:
        """The PEFT model with nothing of ours left in it, for export. Training is over after this."""
        self.set_checkpointing(False)
        self._plain.activate()
        self._current.step = None
        return self.model

    def examples(self, numbers: Sequence[int]) -> list[Example]:
        return [self.data.example(number) for number in numbers]

    def longest(self, count: int) -> list[Example]:
        train = self.data.train
        return self.examples(
            train[np.argsort(self.data.lengths[train], kind="stable")[::-1][:count]].tolist()
        )

    def shortened(self, example: Example, length: int) -> Example:
        return Example(example.number, example.ids[:length], example.ids[:length])

    def length(self, example: Example) -> int:
        return len(example.ids)

    def cost(self, examples: Sequence[Example]) -> int:
        return self._path.cost(examples)

    def rough_bytes(self, tokens: int, checkpointing: bool) -> int:
        return rough_pass_bytes(
            self.model.config, self.dtype, tokens, checkpointing, isinstance(self._path, FastPath)
        )

    def counts(self, examples: Sequence[Example]) -> dict[str, int]:
        return {_TERM: sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)}

    def losses(self, examples: Sequence[Example], step: int | None) -> dict[str, torch.Tensor]:
        return {_TERM: self._path.summed_loss(examples, step)}

    def set_checkpointing(self, on: bool) -> None:
        set_checkpointing(self.model.get_base_model(), on)


def rough_pass_bytes(config: Any, dtype: torch.dtype, tokens: int, checkpointing: bool, fast: bool) -> int:
    """From the model's sizes alone, and on the generous side."""
    text = config.get_text_config()
    hidden, layers = text.hidden_size, getattr(text, "num_hidden_layers", 1)
    inner = getattr(text, "intermediate_size", None)
    layer = dtype.itemsize * (16 * hidden + 5 * (inner if isinstance(inner, int) else 4 * hidden))
    kept = 2 * layer + 2 * layers * hidden * dtype.itemsize if checkpointing else layers * layer
    return tokens * kept + min(tokens, 256 if fast else tokens) * text.vocab_size * 16


def _rotary_depends_on_batch(config: Any, longest: int) -> bool:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and longest > rope.get(
        "original_max_position_embeddings", math.inf
    )
