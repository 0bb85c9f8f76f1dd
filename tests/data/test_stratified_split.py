"""The held-out split of a job with heads."""

import random
from collections import Counter

import numpy as np
import pytest

from loraworks import Spec
from loraworks.data.prepare import prepare
from loraworks.data.report import data_report
from loraworks.data.sampling.held_out import stratified_mask
from loraworks.data.tokens.examples import Example
from loraworks.hub.vocabulary import load_vocabulary
from tests.support import tiny

HEAD = {"name": "y", "kind": "classification", "column": "y"}


def held_out(cells, head=HEAD, keys=None, read=None, **settings):
    """Return the numbers of the held-out examples, each of which has one of these cells as its label."""

    def example(number):
        if read is not None:
            read.append(number)
        return Example(number, np.empty(0), np.empty(0), {"targets": {"y": cells[number]}})

    spec = Spec.parse({"base_model": "m", "dataset_path": "d", "heads": [head]} | settings)
    keys = np.arange(len(cells)) if keys is None else np.array(keys)
    return np.flatnonzero(stratified_mask(keys, spec, example)).tolist()


@pytest.mark.parametrize(("rows", "expected"), [(9, 0), (100, 10), (300, 20), (770, 38), (5000, 200)])
def test_auto_takes_little_from_a_small_file(rows, expected):
    assert len(held_out([str(n % 3) for n in range(rows)])) == expected


@pytest.mark.parametrize("seed", range(3))
def test_each_class_gives_its_share(seed):
    cells = ["a"] * 300 + ["b"] * 100 + [f"rare {n}" for n in range(20) for _ in range(10)]
    taken = Counter(cells[n] for n in held_out(cells, eval_fraction=0.1, seed=seed))
    assert taken == {label: count // 10 for label, count in Counter(cells).items()}


@pytest.mark.parametrize(
    ("head", "cell"),
    [
        (HEAD, lambda label: label),
        (HEAD | {"kind": "multi_label"}, lambda label: ["usual", label]),
        (HEAD | {"level": "token"}, lambda label: [[0, "usual"], [1, label]]),
    ],
)
def test_every_label_stays_in_training(head, cell):
    labels = [f"{size} {n}" for size in (1, 2, 3) for n in range(20) for _ in range(size)]
    held = held_out([cell(label) for label in labels], head, eval_fraction=0.9)
    assert len(held) == 60
    assert {label for n, label in enumerate(labels) if n not in held} == set(labels)


def test_duplicates_stay_together_and_the_rows_order_does_not_matter():
    def held_keys(keys):
        return Counter(keys[n] for n in held_out([str(key % 4) for key in keys], keys=keys))

    keys = [*range(100)] * 2
    assert list(held_keys(keys).values()) == [2] * 10
    assert held_keys(random.Random(0).sample(keys, 200)) == held_keys(keys)


def test_few_labels_of_a_large_file_are_read():
    assert len(held_out(["a", "b"] * 100_000, read=(read := []))) == 200
    assert len(read) < 21_000


def test_a_resumed_run_keeps_the_split_that_it_began_with(llama, tmp_path):
    rows = [{"text": f"tea {n}", "y": n % 20} for n in range(100)]
    job = {"base_model": llama, "dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "heads": [HEAD]}

    def split(version, resumed=None):
        data = prepare(
            Spec.parse(job | {"defaults_version": version}), load_vocabulary(llama), {}, resumed=resumed
        )
        return data.fingerprint, data.held_out.tolist()

    old, new = split(1), split(2)
    assert len({n % 20 for n in old[1]}) < len({n % 20 for n in new[1]}) == 10
    assert (split(2, resumed=old[0]), split(1, resumed=new[0])) == (old, new)


@pytest.mark.parametrize(("labels", "held"), [(40, 0), (36, 4), (4, None)])
def test_a_note_says_when_rare_labels_leave_fewer_held_out_than_were_asked_for(llama, tmp_path, labels, held):
    file = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": f"tea {n}", "y": n % labels} for n in range(40)])
    spec = Spec.parse({"base_model": llama, "dataset_path": file, "heads": [HEAD], "eval_fraction": 0.25})
    notes = data_report(prepare(spec, load_vocabulary(llama), {}))["notes"]
    expected = (
        [] if held is None else [f"eval_fraction asks for 10 held-out example(s), but there are {held}"]
    )
    assert [note.partition(", because every label")[0] for note in notes if "held-out" in note] == expected
