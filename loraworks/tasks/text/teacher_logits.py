"""A teacher's top logits for each trained token, and their cache on disk.

A distribution is kept as the log-probabilities of its likeliest tokens, and then that of all the others
together. An entry has those of many examples, as `<place>.tokens` and `<place>.log_probabilities`.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tensor_cache import TensorCache, read_entry, write_entry
from loraworks.hub.fingerprint import current_version
from loraworks.hub.teacher import teacher_as_base
from loraworks.hub.vocabulary import load_config
from loraworks.spec import Spec
from loraworks.spec.paths import data_cache

FORMAT = 1
_ENTRY_TOKENS = 2**14  # a pause or a crash loses the teacher's work on at most about this many
_EXCLUDED = -1e9  # a logit that adds nothing to a softmax, and whose gradient is not NaN as -inf's would be


class TopLogits(NamedTuple):
    tokens: torch.Tensor  # [trained tokens, k]
    log_probabilities: torch.Tensor  # [trained tokens, k + 1]


def log_probabilities_of(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Return the log-probabilities of these tokens and of the rest, from logits [rows, vocabulary]."""
    rest = logits.scatter(1, tokens, _EXCLUDED).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, tokens), rest], 1).log_softmax(1)


def top_k(spec: Spec, data: PreparedData) -> int:
    return min(spec.teacher_top_k, len(data.vocabulary.tokenizer))


class TeacherLogits:
    """The cache's entries for the examples of one run.

    Which examples share an entry follows from the run alone. So an entry that is made again, after a pause or
    on another machine, is computed in the same batches, and has the same values.
    """

    def __init__(self, spec: Spec, data: PreparedData, numbers: Iterable[int]) -> None:
        self.cache = TensorCache(data_cache() / "teachers", FORMAT)
        with teacher_as_base(spec) as teacher:
            version = current_version(teacher.base_reference)
            config = load_config(teacher.base_reference).to_json_string()
        settings = (
            spec.teacher_quantization,
            spec.mixed_precision,
            top_k(spec, data),
            spec.distill_temperature,
            data.vocabulary.size,  # the teacher's logits are cut to the student's
        )
        ordered = np.array(sorted(numbers))
        _, starts = np.unique(np.cumsum(data.lengths[ordered]) // _ENTRY_TOKENS, return_index=True)
        self.entries: list[tuple[Path, list[int]]] = [
            (self.cache.path([version.to_dict(), config, settings, _digest(data, some)]), some.tolist())
            for some in np.split(ordered, starts[1:])
        ]
        self._places = {n: (path, place) for path, some in self.entries for place, n in enumerate(some)}

    def write(self, entry: Path, examples: Iterable[TopLogits]) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for place, each in enumerate(examples):
            tensors |= dict(zip(_names(place), (each.tokens.int(), each.log_probabilities), strict=True))
        write_entry(entry, tensors)

    def read(self, number: int) -> TopLogits:
        entry, place = self._places[number]
        tokens, log_probabilities = read_entry(entry, *_names(place)).values()
        return TopLogits(tokens.long(), log_probabilities)


def _names(place: int) -> list[str]:
    return [f"{place}.{field}" for field in TopLogits._fields]


def _digest(data: PreparedData, numbers: np.ndarray) -> str:
    total = hashlib.sha256(data.lengths[numbers].tobytes())
    for example in map(data.example, numbers):
        total.update(example.ids.tobytes() + example.labels.tobytes())
    return total.hexdigest()
