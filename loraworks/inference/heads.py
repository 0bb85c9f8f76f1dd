"""Classification and regression heads. Each is one linear layer, in fp32, on the last hidden states."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig

from loraworks.data.records.labels import HeadOutputs
from loraworks.data.sampling.order import seeded_hash
from loraworks.data.tokens.examples import Example
from loraworks.fast.forward import ForwardOutput
from loraworks.formats import outputs
from loraworks.hub.vocabulary import architecture

# A label, a list of labels, a number or a vector. A token-level head gives a list of one for each word.
# With probabilities, it is a mapping, as `Head.with_probabilities` describes.
Prediction = str | float | Sequence["Prediction"] | Mapping[str, "Prediction"]


class Head:
    def __init__(
        self, resolved: HeadOutputs, config: PreTrainedConfig, seed: int, device: torch.device
    ) -> None:
        self.outputs, self.spec, self.name = resolved, resolved.head, resolved.head.name
        default = "mean" if architecture(config) == "encoder" else "prompt"
        self.pooling = default if self.spec.pooling == "auto" else self.spec.pooling
        width = config.get_text_config().hidden_size
        # The seed depends on the head's name, so adding another head does not change these weights.
        generator = torch.Generator().manual_seed(int(seeded_hash(np.array([seed]), *self.name.encode())[0]))
        weight = torch.randn(resolved.width, width, generator=generator) * 0.1 / width**0.5
        self.weight = torch.nn.Parameter(weight.to(device))
        self.bias = torch.nn.Parameter(torch.zeros(resolved.width, device=device))
        self.is_loaded = False  # whether the weights are those of an earlier run

    def tensors(self) -> dict[str, torch.nn.Parameter]:
        return {f"{self.name}.weight": self.weight, f"{self.name}.bias": self.bias}

    def labelled(self, examples: Sequence[Example]) -> tuple[dict[int, list[int]], list[Any]]:
        """Return the labelled positions of each example that has labels, and those labels in order."""
        found = {
            i: own[self.name]
            for i, e in enumerate(examples)
            if self.name in (own := e.extras.get("targets", ()))
        }
        if self.spec.level == "example":
            return {index: [] for index in found}, list(found.values())
        at = {index: [position for position, _ in pairs] for index, pairs in found.items()}
        return at, [label for pairs in found.values() for _, label in pairs]

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        """Return [labels, width]: the numbers, or a 1 for each true label that the head has an output for."""
        if not self.spec.has_labels:
            return np.array(labels, np.float32).reshape(len(labels), self.outputs.width)
        array, index = np.zeros((len(labels), self.outputs.width), np.float32), self.outputs.index
        for row, label in zip(array, labels, strict=True):
            row[[index[one] for one in (label if isinstance(label, list) else [label]) if one in index]] = 1
        return array

    def scores(
        self, output: ForwardOutput, examples: Sequence[Example], labelled: dict[int, list[int]]
    ) -> torch.Tensor:
        """Return the head's outputs, with the shape [labels, width]."""
        return torch.nn.functional.linear(self.features(output, examples, labelled), self.weight, self.bias)

    def features(
        self, output: ForwardOutput, examples: Sequence[Example], labelled: dict[int, list[int]]
    ) -> torch.Tensor:
        """Return the hidden states that the head reads, with the shape [labels, hidden size].

        `labelled` maps an example's index to token positions, which only a token-level head uses.
        """
        picked = []
        for index, positions in labelled.items():
            rows = output.rows[index]
            if self.spec.level == "token":
                picked.append(rows[positions])
            elif self.pooling == "mean":
                picked.append(rows)
            else:
                prompt = examples[index].extras.get("prompt", -1)
                picked.append(rows[[{"first": 0, "last": -1, "prompt": prompt}[self.pooling]]])
        features = output.hidden.index_select(0, output.row_indices(picked)).float()
        if self.spec.level == "example" and self.pooling == "mean" and picked:
            features = torch.stack([part.mean(0) for part in features.split([len(p) for p in picked])])
        return features

    def predictions(self, scores: torch.Tensor) -> Sequence[Prediction]:
        """Turn scores into labels or numbers, in the form that the training data has them."""
        labels, kind = self.outputs.labels, self.spec.kind
        if kind == "classification":
            return [labels[index] for index in scores.argmax(-1).tolist()]
        if kind == "multi_label":
            return [
                [label for label, on in zip(labels, row, strict=True) if on] for row in (scores > 0).tolist()
            ]
        return (scores[:, 0] if kind == "regression" else scores).tolist()

    def with_probabilities(self, scores: torch.Tensor, top_labels: int) -> Sequence[Prediction]:
        """Return each `label` with its `probability`, and the `probabilities` of the likeliest labels.

        For a multi-label head, the first two are lists. A head that predicts numbers gives only its `value`.
        """
        predictions, labels = self.predictions(scores), self.outputs.labels
        if not self.spec.has_labels:
            return [{"value": each} for each in predictions]
        multi_label = self.spec.kind == "multi_label"
        probabilities = (scores.sigmoid() if multi_label else scores.softmax(-1)).cpu()
        values, indexes = probabilities.topk(min(top_labels, len(labels)))
        chosen = (
            [row[on] for row, on in zip(probabilities, (scores > 0).cpu(), strict=True)]
            if multi_label
            else values[:, 0]
        )
        return [
            {
                "label": label,
                "probability": own.tolist(),
                "probabilities": {labels[index]: value for index, value in zip(likeliest, top, strict=True)},
            }
            for label, own, likeliest, top in zip(
                predictions, chosen, indexes.tolist(), values.tolist(), strict=True
            )
        ]


def save_heads(heads: Sequence[Head], folder: Path) -> None:
    if tensors := {name: tensor.detach() for head in heads for name, tensor in head.tensors().items()}:
        save_file(tensors, folder / outputs.HEADS)


@torch.no_grad()
def load_heads(heads: Sequence[Head], folder: Path) -> None:
    stored = load_file(folder / outputs.HEADS) if heads else {}
    for head in heads:
        for name, tensor in head.tensors().items():
            tensor.copy_(stored[name])
        head.is_loaded = True
