"""A new head starts from a fit to the model's features."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import loraworks
from loraworks.data.prepare import prepare
from loraworks.data.sampling.order import seeded_hash
from loraworks.hub.vocabulary import load_vocabulary
from loraworks.inference.heads import Head
from loraworks.ipc.progress import Stopped
from loraworks.tasks.text import head_fit
from loraworks.tasks.text.linear_fit import fit_linear
from tests.support import classifier, tiny
from tests.support.training import train_with


def clusters(rows, width, seed):
    """Five overlapping classes of unequal sizes, with correlated noise, far from the origin."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, mixing = fixed.normal(size=(5, width)) * 2 / width**0.5, fixed.normal(size=(3, width)) / 2
    labels = rng.choice(5, rows, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    return 7 + means[labels] + rng.normal(size=(rows, width)) + rng.normal(size=(rows, 3)) @ mixing, labels


def scores(kind, features, targets, unseen):
    weight, bias = fit_linear(kind, torch.tensor(features), torch.tensor(targets))
    return functional.linear(torch.tensor(unseen).float(), weight, bias).double()


@pytest.mark.parametrize(("rows", "width"), [(600, 16), (100, 128)])
def test_each_kind_of_fit_is_about_as_good_on_unseen_rows_as_scikit_learn_at_its_best(rows, width):
    (features, labels), (unseen, truth) = clusters(rows, width, 1), clusters(2000, width, 2)
    hot, true_hot, penalties = np.eye(5)[labels], np.eye(5)[truth], (0.003, 0.03, 0.3)

    ours = scores("classification", features, hot, unseen).softmax(1).numpy()
    peers = [LogisticRegression(C=each, solver="newton-cg") for each in penalties]
    peers.append(LinearDiscriminantAnalysis("lsqr", shrinkage="auto"))
    best = min(log_loss(truth, peer.fit(features, labels).predict_proba(unseen)) for peer in peers)
    assert log_loss(truth, ours) < 1.1 * best

    ours = scores("multi_label", features, hot, unseen).sigmoid()[:, 0].numpy()
    fitted = (peer.fit(features, hot[:, 0]).predict_proba(unseen) for peer in peers)
    assert log_loss(true_hot[:, 0], ours) < 1.1 * min(log_loss(true_hot[:, 0], each) for each in fitted)

    ours = scores("vector", features, 1e6 + 1e3 * hot, unseen).numpy()
    fitted = (Ridge(1 / each).fit(features, 1e6 + 1e3 * hot).predict(unseen) for each in penalties)
    error, *others = (np.square(each - 1e6 - 1e3 * true_hot).mean() for each in (ours, *fitted))
    assert error < 1.1 * min(others)


def test_labels_that_the_features_cannot_predict_give_their_shares_and_no_confidence():
    rng = np.random.default_rng(0)
    hot = np.eye(2)[(np.arange(200) % 4 == 0).astype(int)]
    found = scores("classification", rng.normal(size=(200, 300)), hot, rng.normal(size=(50, 300))).softmax(1)
    assert found[:, 1].mean() == pytest.approx(0.25, abs=0.03) and found[:, 1].max() < 0.5


@pytest.mark.parametrize("features", [torch.ones(9, 4), torch.eye(4), torch.eye(9).log()])
def test_features_that_are_alike_or_too_few_or_infinite_give_no_fit(features):
    assert fit_linear("regression", features, torch.arange(len(features))[:, None]) is None


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its learning rate is so low that the heads stay as they were fitted."""
    folder = tmp_path_factory.mktemp("fit")
    tags = {"name": "tags", "kind": "classification", "column": "tags", "level": "token"}
    rows = [
        row | {"tags": [str(w in classifier.MOODS) for w in row["text"].split()]} for row in classifier.ROWS
    ]
    rows[3].pop("mood")
    changes = {
        "dataset_path": tiny.write_jsonl(folder / "tagged.jsonl", rows),
        "heads": [*classifier.HEADS, tags],
    }
    brief = {"evaluations": [], "max_steps": 2, "learning_rate": 1e-12, "fast_path": False}
    return classifier.job(folder) | changes | brief


def heads_of(run):
    return load_file(run / "adapter/heads.safetensors")


@pytest.fixture(scope="module")
def fitted(job, tmp_path_factory):
    return (run := tmp_path_factory.mktemp("fitted")), loraworks.train(job, run)


def test_the_heads_are_fitted_to_the_frozen_features_of_the_training_rows(job, fitted):
    run, report = fitted
    rows = [classifier.ROWS[n] for n in np.argsort(seeded_hash(np.arange(90), 42))]
    batch = AutoTokenizer.from_pretrained(job["base_model"])(
        [row["text"] for row in rows], padding=True, return_tensors="pt"
    )
    hidden = AutoModel.from_pretrained(job["base_model"])(batch["input_ids"], batch["attention_mask"])[0]
    mask = batch["attention_mask"][..., None]
    features, lengths = (hidden * mask).sum(1) / mask.sum(1), torch.tensor([[row["length"]] for row in rows])
    expected = fit_linear("regression", features.detach(), lengths)
    torch.testing.assert_close(heads_of(run)["length.weight"], expected.weight, rtol=1e-3, atol=1e-4)

    before, after = report["held_out_before"], report["held_out_after"]
    assert all(after[f"loss/{head['name']}"] < before[f"loss/{head['name']}"] for head in classifier.HEADS)
    tags = loraworks.load(run).predict([row["text"] for row in classifier.HELD_OUT])
    assert sum(each["tags"][:2] == ["True", "True"] for each in tags) >= 18


@pytest.mark.slow
def test_the_fit_does_not_depend_on_micro_batches(job, fitted, tmp_path):
    loraworks.train(job | {"micro_batch_tokens": 40, "fast_path": True}, tmp_path)
    torch.testing.assert_close(heads_of(tmp_path), heads_of(fitted[0]), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_pause_during_the_fit_or_after_it_changes_nothing(job, tmp_path, monkeypatch):
    job, features, calls = job | {"learning_rate": 0.01, "micro_batch_tokens": 256}, head_fit._features, []
    loraworks.train(job, tmp_path / "whole")
    monkeypatch.setattr(head_fit, "_features", lambda *given: calls.append(1) or features(*given))
    for pauses in (lambda now: calls, lambda now: now.current_step):
        with pytest.raises(Stopped):
            train_with(job, tmp_path / "run", lambda now, when=pauses: "pause" if when(now) else None, True)
    calls.clear()
    loraworks.train(job, tmp_path / "run", resume=True)
    assert not calls and tiny.same_tensors(heads_of(tmp_path / "run"), heads_of(tmp_path / "whole"))
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "whole"))


def test_the_fit_reads_a_bounded_sample_and_leaves_a_head_with_too_many_outputs(job, tmp_path, monkeypatch):
    features, seen = head_fit._features, []
    monkeypatch.setattr(head_fit, "_features", lambda *given: seen.extend(given[-1]) or features(*given))
    monkeypatch.setattr(head_fit, "_ROWS", 12)
    many = classifier.HEADS[1] | {"labels": [*classifier.MOODS, *(f"other {n}" for n in range(2046))]}
    report = loraworks.train(job | {"heads": [many, *job["heads"][2:]], "ignore_columns": ["mood"]}, tmp_path)
    assert len(seen) == 12
    (note,) = [note for note in report["notes"] if "random weights" in note]
    assert note.startswith("The head topics has too many outputs")


@pytest.mark.parametrize(("weight", "expected"), [(None, range(8)), (1, range(18, 33))])
def test_the_sample_follows_the_datasets_weights_and_has_nothing_held_out(
    job, tmp_path, monkeypatch, weight, expected
):
    monkeypatch.setattr(head_fit, "_ROWS", 60)
    datasets = [
        {"path": tiny.write_jsonl(tmp_path / f"{mood}.jsonl", rows), "weight": weight}
        for mood, count in (("usual", 1000), ("rare", 40))
        if (rows := [{"text": f"{mood} {n}", "mood": mood} for n in range(count)])
    ]
    settings = {"datasets": datasets, "heads": classifier.HEADS[:1], "eval_fraction": 0.2}
    spec, vocabulary = (
        loraworks.Spec(base_model=job["base_model"], **settings),
        load_vocabulary(job["base_model"]),
    )
    data = prepare(spec, vocabulary, {})
    (sample,), numbers = head_fit._draw(data, [Head(*data.heads, vocabulary.config, 0, torch.device("cpu"))])
    assert len(numbers) == 60 and not set(numbers) & set(data.held_out.tolist())
    assert sample.labels.count("rare") in expected
