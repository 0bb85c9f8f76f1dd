"""Which examples are held out."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from loraworks.data.sampling.order import seeded_hash
from loraworks.data.tokens.examples import Example
from loraworks.errors import DataError
from loraworks.spec import DataSpec, Head

_AUTO_HELD_OUT = 200
_ENOUGH_TO_JUDGE = 20  # the fewest held-out examples from which a run gets verdicts
_SPARE_GROUPS = 20_000  # whose labels are read, beyond as many as are to be held out


def held_out_mask(keys: np.ndarray, spec: DataSpec) -> np.ndarray:
    """Whole groups of duplicates, in an order that the seed and their content decide."""
    if not (wanted := wanted_count(len(keys), spec, auto=len(keys) // 10)):
        return np.zeros(len(keys), bool)
    group_of, sizes, small = _groups(keys, spec, wanted)
    # One group always stays to train on.
    count = min(int(np.searchsorted(np.cumsum(sizes[small]), wanted)) + 1, len(sizes) - 1)
    return np.isin(group_of, small[:count])


def stratified_mask(keys: np.ndarray, spec: DataSpec, example: Callable[[int], Example]) -> np.ndarray:
    """Hold out each class in proportion to its size, and leave an example of every label to train on.

    A classifier gains much from each of a few examples, so `auto` takes less than in `held_out_mask`.
    """
    auto = min(len(keys) // 10, max(_ENOUGH_TO_JUDGE, len(keys) // 20))
    if not (wanted := wanted_count(len(keys), spec, auto)):
        return np.zeros(len(keys), bool)
    group_of, sizes, small = _groups(keys, spec, wanted)
    candidates = small[: wanted + _SPARE_GROUPS]
    labels: dict[int, set[_Label]] = {group: set() for group in candidates.tolist()}
    for number in np.flatnonzero(np.isin(group_of, candidates)).tolist():
        labels[group_of[number]] |= _labels(example(number), spec.heads)

    in_training, held = Counter(chain.from_iterable(labels.values())), list[int]()
    for group in candidates[_interleaved(list(labels.values()), spec)].tolist():
        if wanted <= 0 or len(held) == len(sizes) - 1:
            break
        if all(in_training[label] > 1 for label in labels[group]):
            in_training.subtract(labels[group])
            held.append(group)
            wanted -= sizes[group]
    return np.isin(group_of, held)


def wanted_count(examples: int, spec: DataSpec, auto: int = 0) -> int:
    """Return the number of examples that `eval_fraction` asks for, given the number that `auto` would."""
    if spec.eval_fraction == "auto":
        return min(auto, _AUTO_HELD_OUT)
    return max(1, round(examples * spec.eval_fraction)) if spec.eval_fraction else 0


def _groups(keys: np.ndarray, spec: DataSpec, wanted: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Number the groups of duplicates at random.

    Return each example's group, each group's size, and the groups that would not overshoot `wanted` by far.
    """
    _, group_of, sizes = np.unique(seeded_hash(keys, spec.seed), return_inverse=True, return_counts=True)
    if len(sizes) == 1 and spec.eval_fraction != "auto":
        raise DataError(
            "The data has only one distinct example, so none can be held out. Set eval_fraction=0.",
            "eval_fraction",
        )
    return group_of, sizes, np.flatnonzero(sizes <= max(wanted, sizes.min()))


_Label = tuple[str, str | None]  # a head's name with one of its labels, or with None for any of its values


def _labels(example: Example, heads: Sequence[Head]) -> set[_Label]:
    found, targets = set[_Label](), example.extras.get("targets", {})
    for head in (head for head in heads if head.name in targets):
        found.add((head.name, None))
        if head.has_labels:
            cell = targets[head.name]
            for each in (label for _, label in cell) if head.level == "token" else [cell]:
                found.update((head.name, label) for label in (each if isinstance(each, list) else [each]))
    return found


def _interleaved(labels: Sequence[set[_Label]], spec: DataSpec) -> np.ndarray:
    """Return an order in which each class's groups are evenly spaced, from a random start."""
    classifiers = {h.name for h in spec.heads if (h.kind, h.level) == ("classification", "example")}
    members: dict[frozenset[_Label], list[int]] = {}
    for index, own in enumerate(labels):
        members.setdefault(frozenset(label for label in own if label[0] in classifiers), []).append(index)
    starts, places = seeded_hash(np.arange(len(members)), spec.seed) / 2**64, np.empty(len(labels))
    for start, indexes in zip(starts, members.values(), strict=True):
        places[indexes] = (start + np.arange(len(indexes))) / len(indexes)
    return np.argsort(places, kind="stable")
