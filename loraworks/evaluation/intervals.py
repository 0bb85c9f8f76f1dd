"""Scores with 95% confidence intervals, where each row of a file is one observation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loraworks.engine.intervals import Z, wilson
from loraworks.evaluation.answers import Answer
from loraworks.evaluation.classes import ClassReport
from loraworks.formats.evaluation import Score


@dataclass(frozen=True)
class Measurement:
    """One metric, measured on one model."""

    name: str
    measure: str
    examples: int | None
    score: Score
    answers: Sequence[Answer] = ()  # in the order of the file's rows
    classes: ClassReport | None = None


def proportion(hits: Sequence[bool]) -> Score:
    """Return the share of hits, with Wilson's interval."""
    share = sum(hits) / len(hits)
    return Score(share, *wilson(share, len(hits)))


def mean(values: Sequence[float]) -> Score:
    """Return the mean, with the normal interval. Values of only 0 and 1 get Wilson's, and one value none."""
    if set(values) <= {0, 1}:
        return proportion([bool(value) for value in values])
    value = float(np.mean(values))
    if len(values) == 1:
        return Score(value, None, None)
    half = Z * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return Score(value, value - half, value + half)


def ratio(numerators: Sequence[float], denominators: Sequence[float], maximum: float = math.inf) -> Score:
    """Return the ratio of two sums, with an interval by the delta method.

    The tokens of one row are not independent, so each row gives one numerator and one denominator.
    """
    a, b, count = np.array(numerators, float), np.array(denominators, float), len(numerators)
    value = a.sum() / max(b.sum(), 1e-12)
    spread = math.sqrt(np.square(a - value * b).sum() * count / (count - 1)) if count > 1 else math.inf
    half = Z * spread / max(b.sum(), 1e-12)
    return Score(float(value), float(max(0, value - half)), float(min(maximum, value + half)))


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # beyond that, a float overflows
