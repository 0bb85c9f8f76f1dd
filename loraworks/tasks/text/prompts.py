"""What is known of a GRPO job's answers before any is sampled: their number, length and memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import PreTrainedConfig

from loraworks.data.prepare import PreparedData
from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.tokenizing import resolve_lengths
from loraworks.engine.sampling import CacheSizes
from loraworks.generation.scheduler import cache_bytes_for
from loraworks.generation.traits import token_values
from loraworks.spec import Spec

ANSWERS_AT_ONCE = 256
CACHE_COPIES = 2  # the generator copies its key-value cache whenever answers join or leave a batch

_HELD_OUT_ANSWERS = 256  # these give a reward between 0 and 1 to within about 0.06
_PROBED_ANSWERS = 1024  # more than any micro-batch has


def _longest_sequence(data: PreparedData) -> int:
    return resolve_lengths(data.spec, data.vocabulary)[0]


def answer_limit(spec: Spec, data: PreparedData, prompt_tokens: int) -> int:
    """Return the most tokens that may follow a prompt."""
    return min(spec.max_completion_tokens, _longest_sequence(data) - prompt_tokens)


def held_out_answers(spec: Spec, data: PreparedData) -> int:
    """Return how many answers an evaluation samples for each held-out prompt."""
    return min(spec.num_generations, math.ceil(_HELD_OUT_ANSWERS / max(1, len(data.held_out))))


def with_answer(prompt: Example, answer: Sequence[int] | np.ndarray) -> Example:
    labels = np.concatenate([np.full(len(prompt.ids), IGNORED), answer])
    return Example(prompt.number, np.concatenate([prompt.ids, answer]), labels, pictures=prompt.pictures)


def longest_examples(spec: Spec, data: PreparedData, count: int) -> list[Example]:
    """Return the `count` examples that take most memory. Prompts get answers that reach their limit."""
    with_patches = spec.train_vision is True
    if not data.has_prompts:
        return data.longest(count, with_patches)
    count = min(count, _PROBED_ANSWERS)
    examples = []
    for prompt in data.longest(math.ceil(count / spec.num_generations), with_patches):
        tokens = np.arange(answer_limit(spec, data, len(prompt.ids)))
        examples += [
            with_answer(prompt, (tokens + n) % data.vocabulary.size) for n in range(spec.num_generations)
        ]
    return examples[:count]


def mean_length(spec: Spec, data: PreparedData) -> float:
    """Return the tokens in an average example. Sampled answers are taken to reach their limit."""
    lengths = data.lengths[data.train].astype(np.int64)
    if data.has_prompts:
        lengths = np.minimum(lengths + spec.max_completion_tokens, _longest_sequence(data))
    return float(lengths.mean())


def cache_sizes(
    spec: Spec, config: PreTrainedConfig, dtype: torch.dtype, tokens: int, prompts: int
) -> CacheSizes:
    """Return the memory that sampling takes for this many prompts, each of `tokens` with its answer."""
    token_bytes = token_values(config.get_text_config(decoder=True)) * dtype.itemsize
    one = CACHE_COPIES * cache_bytes_for(1, tokens, token_bytes)
    return CacheSizes(least=one, wanted=one * min(prompts * spec.num_generations, ANSWERS_AT_ONCE))


def notes_on_prompts(spec: Spec, data: PreparedData) -> Iterator[str]:
    room = _longest_sequence(data) - data.lengths.astype(np.int64)
    if data.has_prompts and (cramped := int((room < spec.max_completion_tokens).sum())):
        yield (
            f"{cramped:,} prompt(s) leave less room than max_completion_tokens within max_seq_length, "
            f"{_longest_sequence(data):,} tokens, so their answers are cut sooner: the longest prompt's at "
            f"{int(room.min()):,} tokens."
        )
