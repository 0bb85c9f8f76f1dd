"""Next-token prediction on a causal language model with a LoRA adapter."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from loraworks.data.building import IGNORED
from loraworks.data.prepare import Example, Prepared
from loraworks.fast.check import Choice, choose_path
from loraworks.fast.lora import join_weights
from loraworks.fast.path import FastPath, PlainPath
from loraworks.memory.tracing import Activations, from_sizes, trace
from loraworks.models.adapter import attach_adapter, never_learnt, unadapted_experts
from loraworks.models.base import layers_of, set_checkpointing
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
        self.weights, self.layers = {_TERM: 1.0}, len(layers_of(base))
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

    def lay_out_weights(self) -> None:
        if self._spec.fast_path and not self._spec.dropout:
            join_weights(self.model)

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
                "dropout gives each example its own activations, so shared prefixes are not computed once, "
                "and projections are not joined."
            )
        return choice

    def plain_model(self) -> Any:
        """The PEFT model with nothing of ours left in it, for export. Training is over after this."""
        self.set_checkpointing(0)
        self._plain.activate()
        self._current.step = None
        return self.model

    def examples(self, numbers: Sequence[int]) -> list[Example]:
        return [self.data.example(number) for number in numbers]

    def longest(self, count: int) -> list[Example]:
        return self.data.longest(count)

    def shortened(self, example: Example, length: int) -> Example:
        return example.shortened(length)

    def length(self, example: Example) -> int:
        return len(example.ids)

    def cost(self, examples: Sequence[Example]) -> int:
        return self._path.cost(examples)

    def activations(self, examples: Sequence[Example], *, traced: bool) -> Activations:
        config, fast = self.data.vocabulary.config, isinstance(self._path, FastPath)
        if traced:
            return trace(self._spec, config, self.dtype, examples, fast)
        return from_sizes(config, self.dtype, self.cost(examples), fast)

    def counts(self, examples: Sequence[Example]) -> dict[str, int]:
        return {_TERM: sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)}

    def losses(self, examples: Sequence[Example], step: int | None) -> dict[str, torch.Tensor]:
        return {_TERM: self._path.summed_loss(examples, step)}

    def set_checkpointing(self, layers: int) -> None:
        set_checkpointing(self.model.get_base_model(), layers)


def _rotary_depends_on_batch(config: Any, longest: int) -> bool:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and longest > rope.get(
        "original_max_position_embeddings", math.inf
    )
