"""A head's loss and its metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from loraworks.data.prepare import PreparedData
from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.examples import Example
from loraworks.devices.transfers import to_device
from loraworks.engine.task import Sums
from loraworks.fast.forward import ForwardOutput, RequestedOutputs
from loraworks.formats.stored import Metrics
from loraworks.inference.heads import Head
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.tasks.text.objectives.base import Objective


class HeadLoss(Objective):
    needs = RequestedOutputs(losses=False, hidden=True)

    def __init__(self, head: Head) -> None:
        self.name, self.weight, self._head = head.name, head.spec.weight, head

    def count(self, examples: Sequence[Example]) -> int:
        labels = self._head.labelled(examples)[1]
        if self._head.spec.kind == "classification":  # a held-out label that training lacks has no loss
            return sum(label in self._head.outputs.index for label in labels)
        return len(labels)

    def sums(self, output: ForwardOutput, examples: Sequence[Example]) -> Sums:
        head = self._head
        at, labels = head.labelled(examples)
        scores = head.scores(output, examples, at)
        if head.spec.kind == "classification":
            indexes = np.array([head.outputs.index.get(label, IGNORED) for label in labels], np.int64)
            wanted = to_device(indexes, output.device)
            return {
                "loss": functional.cross_entropy(scores, wanted, ignore_index=IGNORED, reduction="sum"),
                "right": (scores.argmax(1) == wanted).sum(),
                "labels": torch.tensor(len(labels)),
            }
        wanted = to_device(head.targets(labels), output.device)
        if head.spec.kind == "multi_label":
            loss = functional.binary_cross_entropy_with_logits(scores, wanted, reduction="none").mean(1).sum()
            return {
                "loss": loss,
                "right": (wanted * (scores > 0)).sum(),
                "named": sum(map(len, labels)) + (scores > 0).sum(),
            }
        error = scores - wanted
        cosine = functional.cosine_similarity(scores, wanted).sum()
        return {"loss": error.square().mean(1).sum(), "error": error.abs().mean(1).sum(), "cosine": cosine}

    def metrics(self, sums: Mapping[str, torch.Tensor], count: int) -> Metrics:
        kind = self._head.spec.kind
        if kind == "classification":
            return {"accuracy": float(sums["right"]) / float(sums["labels"])}
        if kind == "multi_label":
            return {"f1": 2 * float(sums["right"]) / max(1, float(sums["named"]))}
        cosine = {"cosine": float(sums["cosine"]) / count} if kind == "vector" else {}
        return {"mae": float(sums["error"]) / count, **cosine}


def commonest_label_accuracy(data: PreparedData, heads: Sequence[Head]) -> dict[str, float]:
    """Return the held-out accuracy that each classification head would get from its most common label."""
    found = {}
    for head in (head for head in heads if head.spec.kind == "classification"):
        labels = Counter(label for n in data.held_out for label in head.labelled([data.example(n)])[1])
        if labels:
            found[head.name] = labels[head.outputs.commonest] / labels.total()
    return found


def objectives(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    return [HeadLoss(head) for head in model.heads]
