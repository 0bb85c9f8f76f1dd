"""A loaded language model, with methods to compute losses, predict labels and generate text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from peft import PeftModel
from transformers import PreTrainedModel

from loraworks.data.rendering.responses import Generation
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.tokenizing import Prompt
from loraworks.fast.forward import RequestedOutputs
from loraworks.fast.path import ForwardPath, PlainPath
from loraworks.generation.generator import Generator
from loraworks.generation.requests import TokenRequest
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.heads import Head, Prediction
from loraworks.models.adapter import Biases, adapter_off
from loraworks.models.base import add_new_tokens, load_base
from loraworks.models.dropout import DropoutContext
from loraworks.spec import Spec

_MICRO_BATCH_TOKENS = 1024


def process_rank() -> int | None:
    """Return this process's rank, or None if the job has only one process."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if has_ranks else None


class TextModel:
    """A language model with its adapter, its heads and the forward path (plain or fast) that runs it."""

    def __init__(
        self,
        spec: Spec,
        model: PreTrainedModel | PeftModel,
        vocabulary: Vocabulary,
        heads: list[Head],
        dtype: torch.dtype,
        stop_ids: list[int],
        biases: Biases,
    ) -> None:
        self.spec, self.model, self.vocabulary, self.heads = spec, model, vocabulary, heads
        self.stop_ids, self.biases = stop_ids, biases
        self.plain = PlainPath(model, DropoutContext(spec.seed), dtype)
        self.path: ForwardPath = self.plain
        self.on_batch: Callable[[], None] = lambda: None  # called between batches, to report progress

    def use_as_stock(self) -> None:
        """Remove the fast path's patches and turn dropout off, so that other libraries can call the model."""
        self.plain.activate()
        self.plain.dropout.step = None

    @contextmanager
    def base(self) -> Iterator["TextModel"]:
        """Yield the model that training began with, with no adapter and no heads."""
        spec, dtype = self.spec, self.plain.dtype

        def text_model(model: PreTrainedModel | PeftModel) -> TextModel:
            found = TextModel(spec, model, self.vocabulary, [], dtype, self.stop_ids, [])
            found.path = self.path.for_model(model, found.plain.dropout)
            found.on_batch = self.on_batch
            return found

        self.use_as_stock()
        if spec.method == "full":
            model = load_base(spec.base_reference, self.vocabulary.config, self.model.device, dtype)
            add_new_tokens(model, self.vocabulary)
            yield text_model(model.requires_grad_(False))
        else:
            with adapter_off(self.model, self.biases):
                yield text_model(self.model)
        self.plain.activate()

    def _micro_batches(self, sequences: Sequence[Example]) -> Iterator[list[Example]]:
        self.path.activate()
        micro_batch: list[Example] = []
        for sequence in sequences:
            if micro_batch and self.path.cost([*micro_batch, sequence]) > _MICRO_BATCH_TOKENS:
                self.on_batch()
                yield micro_batch
                micro_batch = []
            micro_batch.append(sequence)
        yield from filter(None, [micro_batch])

    @torch.no_grad()
    def losses(self, sequences: Sequence[Example]) -> list[float]:
        """Return each sequence's next-token loss, summed over its trained tokens."""
        return [
            loss
            for micro_batch in self._micro_batches(sequences)
            for loss in self.path.run(micro_batch, None, RequestedOutputs()).losses.tolist()
        ]

    @torch.no_grad()
    def predict(self, examples: Sequence[Example], top_labels: int = 0) -> list[dict[str, Prediction]]:
        """Return each example's predictions by head. A token-level head predicts for each word.

        With `top_labels`, each prediction comes with the probabilities of that many labels.
        """
        order = sorted(range(len(examples)), key=lambda index: len(examples[index].ids))  # for less padding
        found: list[dict[str, Prediction]] = []
        for micro_batch in self._micro_batches([examples[index] for index in order]):
            output = self.path.run(micro_batch, None, RequestedOutputs(losses=False, hidden=True))
            found += (batch_results := [dict[str, Prediction]() for _ in micro_batch])
            words = {
                index: list(example.extras.get("words", ())) for index, example in enumerate(micro_batch)
            }
            for head in self.heads:
                scores = head.scores(output, micro_batch, words)
                predictions = iter(
                    head.with_probabilities(scores, top_labels) if top_labels else head.predictions(scores)
                )
                for each, positions in zip(batch_results, words.values(), strict=True):
                    each[head.name] = (
                        [next(predictions) for _ in positions]
                        if head.spec.level == "token"
                        else next(predictions)
                    )
        return [found[place] for place in np.argsort(order)]

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[Generation]:
        """Return the tokens that greedily follow each prompt. A `ResponseFormat` turns them into text."""
        self.use_as_stock()
        context = (self.vocabulary.context if self.vocabulary.architecture == "decoder" else None) or 10**9
        limits = (max(1, min(max_new_tokens, context - len(prompt.ids))) for prompt in prompts)
        generated: dict[TokenRequest, list[int]] = {
            TokenRequest(self.model, prompt.ids, limit, self.stop_ids, pictures=prompt.pictures): []
            for prompt, limit in zip(prompts, limits, strict=True)
        }
        # Ranks that share a sharded model must make the same forward passes, so none may retry by itself.
        has_ranks = process_rank() is not None
        self.on_batch()
        on_step = (lambda: None) if has_ranks else self.on_batch
        with self.plain.autocast():
            for event in Generator(self.model.device, retries=not has_ranks).run(generated, on_step):
                generated[event.request].append(event.token)
                if event.finish_reason:  # ranks meet in this call, and they always have as many answers
                    self.on_batch()
        return [
            Generation(ids[:-1], stopped=True) if ids[-1] in self.stop_ids else Generation(ids, stopped=False)
            for ids in generated.values()
        ]
