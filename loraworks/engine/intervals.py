"""95% confidence intervals for the held-out metrics.

The loop knows a metric only as a function of sums over examples. So the examples are dealt at random into a
few groups, and the jackknife finds the metric's spread by leaving out one group at a time. That needs no
further forward pass, and nothing of a task or an objective.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from loraworks.data.sampling.order import seeded_hash
from loraworks.formats.stored import Metrics

T = TypeVar("T")

Z = 1.959964  # a normal distribution has 95% of its mass within this many standard deviations
_STUDENT_T = {20: 2.093024, 10: 2.262157, 5: 2.776445}  # the same for a mean of this many groups

Interval = list[float]  # its two ends, as JSON has them


def wilson(share: float, count: int) -> Interval:
    """Return Wilson's interval for a proportion, which stays accurate near 0 and 1."""
    middle = share + Z**2 / (2 * count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return [max(0, (middle - half) / scale), min(1, (middle + half) / scale)]


def random_groups(numbers: Sequence[int]) -> list[list[int]]:
    """Deal examples into groups, always in the same way. Too few for an interval stay in one group."""
    count = next((count for count in _STUDENT_T if count <= len(numbers)), 1)
    shuffled = np.array(numbers)[np.argsort(seeded_hash(np.arange(len(numbers)), 0), kind="stable")]
    return [sorted(shuffled[group::count].tolist()) for group in range(count)]


def without_each(groups: list[T]) -> list[list[T]]:
    """Return the groups with each one left out in turn, or nothing if there is only one."""
    return [others for out in range(len(groups)) if (others := groups[:out] + groups[out + 1 :])]


def intervals(
    whole: Metrics, without_each_group: Sequence[Metrics], counts: Mapping[str, int], examples: int
) -> dict[str, Interval]:
    """Return the interval of each metric that can have one. `counts` is what each term is divided by."""
    found = {}
    for name, value in whole.items() if without_each_group else ():
        measure, _, term = name.partition("/")
        values = [metrics.get(name, math.nan) for metrics in without_each_group]
        # The jackknife does not hold for a maximum, such as the busiest expert's load.
        if not isinstance(value, float) or measure == "busiest" or not np.isfinite([value, *values]).all():
            continue
        if measure == "accuracy" and counts.get(term) == examples:
            found[name] = wilson(value, examples)
        elif measure == "perplexity":
            factor = math.exp(min(_half_width(np.log(values).tolist()), 700))
            found[name] = [value / factor, value * factor]
        else:
            low, high = value - _half_width(values), value + _half_width(values)
            is_share = measure.endswith(("accuracy", "f1", "_share"))
            is_positive = is_share or (measure in ("loss", "mae") and min(values) >= 0)
            found[name] = [max(0, low) if is_positive else low, min(1, high) if is_share else high]
    return found


def _half_width(values: Sequence[float]) -> float:
    return _STUDENT_T[len(values)] * math.sqrt((len(values) - 1) * np.var(values))
