"""Fetching a language model's examples, and what it costs to put them in one micro-batch."""

from collections.abc import Sequence
from itertools import groupby

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example
from loraworks.engine.task import Batching
from loraworks.fast.parts import Part
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.prompts import longest_examples

# One more micro-batch takes about as long as this many tokens of padding.
_OVERHEAD_TOKENS = {"cpu": 160, "mps": 1024, "cuda": 4096}


class TextBatching(Batching):
    def __init__(self, spec: Spec, data: PreparedData, model: TextModel, *, one_at_a_time: bool) -> None:
        self._spec, self._data, self._model = spec, data, model
        if one_at_a_time:
            self.max_tokens = 1

    def examples(self, numbers: Sequence[int]) -> list[Example]:
        return [self._data.example(number) for number in numbers]

    def longest(self, count: int) -> list[Example]:
        return longest_examples(self._spec, self._data, count)

    def shortened(self, example: Example, length: int) -> Example:
        return example.shortened(length)

    def length(self, example: Example) -> int:
        return len(example.ids)

    def cost(self, examples: Sequence[Example]) -> int:
        return self._model.path.cost(examples)

    def bundles(self, examples: Sequence[Example]) -> list[list[Example]]:
        """The answers to a prompt have its number, and follow one another."""
        if not self._data.has_prompts:
            return super().bundles(examples)
        return [list(answers) for _, answers in groupby(examples, lambda example: example.number)]

    def groups(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Group padded examples by length, wherever the padding saved outweighs another micro-batch."""
        if Part.PACKING in self._model.path.parts:
            return [list(examples)]
        overhead = _OVERHEAD_TOKENS[self._model.model.device.type]
        longest, *others = sorted(examples, key=self.length, reverse=True)
        groups = [[longest]]
        for done, example in enumerate(others):
            padding = (self.length(groups[-1][0]) - self.length(example)) * (len(others) - done)
            if padding > overhead:
                groups.append([])
            groups[-1].append(example)
        return groups if len(groups) > 1 else [list(examples)]
