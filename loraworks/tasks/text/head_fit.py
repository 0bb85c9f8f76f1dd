"""Starting each new head from a fit to the model's features, so that no step is spent on a random head."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.records.labels import can_be_fitted
from loraworks.data.sampling.order import seeded_hash
from loraworks.data.tokens.examples import Example
from loraworks.distributed.group import Ranks
from loraworks.engine.task import SumOverExamples, Sums
from loraworks.inference.heads import Head
from loraworks.inference.text_model import TextModel
from loraworks.tasks.text.linear_fit import Linear, fit_linear
from loraworks.tasks.text.objectives.head_loss import HeadLoss

log = logging.getLogger(__name__)

# These bound the fit's time and memory, whatever the size of the data.
_ROWS, _TARGET_VALUES = 4096, 2**22  # of one head
_FEATURE_VALUES, _PRODUCTS = 2**25, 2**31  # of all heads; the second is rows times weights
_TOKENS, _EXAMPLES_SEARCHED = 2**19, 50_000
# A fit that gets its own rows right leaves the adapter nothing to learn. Dividing a classifier's scores by
# this keeps its predictions, and makes training draw each class's features together.
_TEMPERATURE = 3


@dataclass
class _Sample:
    """The labelled rows that one head is fitted to. A row is an example, or a word at the level of tokens."""

    head: Head
    limit: int
    rows_by_example: dict[int, int] = field(default_factory=dict)  # by the example's number, in order
    labels: list[Any] = field(default_factory=list)

    @property
    def room(self) -> int:
        return self.limit - len(self.labels)

    def add(self, example: Example) -> bool:
        """Take as many of the example's rows as there is room for, and say whether there were any."""
        if labels := self.head.labelled([example])[1][: self.room]:
            self.rows_by_example[example.number] = len(labels)
            self.labels += labels
        return bool(labels)

    def key(self, number: int) -> str:
        return f"{self.head.name}/{number}"

    def fit(self, features: Sums) -> Linear | None:
        if not self.labels:
            return None
        own = torch.cat([features[self.key(number)] for number in self.rows_by_example])
        return fit_linear(self.head.spec.kind, own, torch.from_numpy(self.head.targets(self.labels)))


def fit_new_heads(
    data: PreparedData, model: TextModel, notes: list[str], sum_over: SumOverExamples, ranks: Ranks
) -> None:
    """Fit the heads that no initial adapter gave. Rank 0 solves, so that all ranks get the same weights."""
    samples, numbers = _draw(data, [head for head in model.heads if not head.is_loaded])
    features = sum_over(numbers, partial(_features, model, samples))
    for sample in samples:
        head = sample.head
        if fitted := ranks.broadcast(partial(sample.fit, features)):
            temperature = _TEMPERATURE if head.spec.kind == "classification" else 1
            with torch.no_grad():
                head.weight.copy_(fitted.weight / temperature)
                head.bias.copy_(fitted.bias / temperature)
            log.info("The head %s starts from a fit to %d labels.", head.name, len(sample.labels))
        else:
            cause = "too few examples that differ" if sample.limit else "too many outputs"
            notes.append(
                f"The head {head.name} has {cause}, so it starts from random weights and not from a fit to "
                "the model's features. It may need a higher heads_learning_rate."
            )


def _draw(data: PreparedData, heads: Sequence[Head]) -> tuple[list[_Sample], list[int]]:
    """Draw each head's rows at random from the training split. Return them, and their examples' numbers."""
    seed, weights = data.spec.seed, [dataset.weight for dataset in data.spec.training_datasets()]
    numbers, keys = data.train, seeded_hash(data.train, seed)
    if any(weights):
        # With the keys scaled, each dataset has its share of the first examples, until it runs out.
        parts = data.part_of(numbers)
        keys = keys / np.array(weights)[parts] * np.bincount(parts)[parts]
        numbers = np.array(_first_rows(data, heads, numbers[np.argsort(keys)])[1], np.int64)
        keys = seeded_hash(numbers, seed, 1)  # cross-validation needs the datasets evenly mixed
    return _first_rows(data, heads, numbers[np.argsort(keys)])


def _first_rows(
    data: PreparedData, heads: Sequence[Head], order: np.ndarray
) -> tuple[list[_Sample], list[int]]:
    samples = [_Sample(head, _row_limit(head, len(heads))) for head in heads]
    numbers, tokens = list[int](), 0
    for number in order[:_EXAMPLES_SEARCHED].tolist():
        if tokens >= _TOKENS or not any(sample.room for sample in samples):
            break
        example = data.example(number)
        if sum(sample.add(example) for sample in samples):
            numbers.append(number)
            tokens += len(example.ids)
    return samples, numbers


def _row_limit(head: Head, heads: int) -> int:
    outputs, width = head.weight.shape
    if not can_be_fitted(outputs, width):
        return 0
    shared = min(_FEATURE_VALUES // width, _PRODUCTS // (outputs * width)) // heads
    return min(_ROWS, _TARGET_VALUES // outputs, shared)


def _features(model: TextModel, samples: Sequence[_Sample], examples: list[Example]) -> Sums:
    """Return each example's features under its own key, so that no sum depends on the micro-batches."""
    output, found = model.path.run(examples, None, HeadLoss.needs), Sums()
    for sample in samples:
        labelled, _ = sample.head.labelled(examples)
        rows = {i: sample.rows_by_example.get(examples[i].number, 0) for i in labelled}
        rows = {index: count for index, count in rows.items() if count}
        features = sample.head.features(output, examples, {i: labelled[i][:n] for i, n in rows.items()})
        keys = (sample.key(examples[index].number) for index in rows)
        found.update(zip(keys, features.cpu().split([*rows.values()]), strict=True))
    return found
