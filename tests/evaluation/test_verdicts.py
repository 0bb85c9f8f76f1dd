"""The rules are tested on made-up curves, and a few real runs show that real curves provoke them too."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

import loraworks
from loraworks import Spec
from loraworks.evaluation.verdicts import Curves, verdicts
from loraworks.formats.plan import AutoSetting, PlanReport
from loraworks.formats.report import RunReport
from tests.support import tiny

BASE = {"base_model": "m", "dataset_path": "d", "learning_rate": 2e-4, "num_epochs": 3}
HEALTHY = [2.0, 1.2, 1.05, 1.01, 1.0, 1.0]


def judged(held_out, training=None, *, count=200, noise=0.04, accuracy=None, spec=None, **fields):
    """Judge a cosine run of 100 steps. Both losses are given at the steps 0, 20, ..., 100."""
    steps = fields.setdefault("steps", 100)
    losses = np.interp(range(1, 101), range(0, 101, 20), training or held_out) + np.sin(range(100)) / 50
    lines = [
        {"step": n + 1, "loss": float(losses[n]), "learning_rate": 1 + math.cos(math.pi * n / 100)}
        for n in range(steps)
    ]
    measured = {
        20 * n: {"loss": loss} | ({"accuracy/mood": accuracy[n]} if accuracy else {})
        for n, loss in enumerate(held_out if count else [])
        if 20 * n <= steps
    }
    for step in filter(None, measured):
        lines[step - 1] |= {f"eval_{name}": value for name, value in measured[step].items()}
    best = min(filter(None, measured), key=lambda step: measured[step]["loss"], default=None)
    after = measured.get(fields.setdefault("exported_step", steps), {})
    intervals = {"loss": [after["loss"] - noise, after["loss"] + noise]} if after else {}
    if accuracy:
        right = stats.binomtest(round(after["accuracy/mood"] * count), count)
        intervals["accuracy/mood"] = list(right.proportion_ci(method="wilson"))
    usual = {
        "spec": Spec.parse(BASE | (spec or {})).model_dump(mode="json"),
        "plan": PlanReport.model_construct(total_steps=100),
        "stopped_early": steps < 100,
        "training_examples": 9 * count,
        "held_out_examples": count,
        "best_step": best,
        "eval_loss_before": held_out[0] if count else None,
        "eval_loss_after": after.get("loss"),
        "held_out_before": measured.get(0, {}),
        "held_out_after": after,
        "held_out_intervals_after": intervals,
    }
    found = verdicts(RunReport.model_construct(**usual | fields), Curves.of(lines))
    for verdict in found:
        Spec.parse(BASE | (spec or {}) | verdict.settings)
    return {verdict.code: verdict for verdict in found}


def settings_of(found):
    return {code: verdict.settings for code, verdict in found.items()}


def test_a_healthy_run_gets_no_verdict():
    assert judged(HEALTHY) == {}
    assert judged([1.1, 0.2, 0.05, 0.02, 0.011, 0.01], noise=0.002) == {}  # it halves, but has converged
    assert judged(HEALTHY, count=0, spec={"eval_fraction": 0}) == {}


@pytest.mark.parametrize(
    ("spec", "longer"), [({}, {"num_epochs": 6}), ({"max_steps": 100}, {"max_steps": 200})]
)
def test_a_loss_that_falls_for_as_long_as_the_learning_rate_allows_is_still_improving(spec, longer):
    assert settings_of(judged([4.3, 4.0, 3.72, 3.55, 3.5, 3.49], spec=spec)) == {"still_improving": longer}


def test_a_run_is_still_improving_even_if_its_flat_end_is_a_hair_above_its_best():
    assert list(judged([4.3, 4.0, 3.72, 3.55, 3.49, 3.491])) == ["still_improving"]


def test_overfitting_names_its_step_unless_that_step_was_exported():
    curves = [2.0, 1.2, 1.0, 1.1, 1.3, 1.35], [2.0, 1.1, 0.7, 0.4, 0.2, 0.1]
    found = judged(*curves)
    assert settings_of(found) == {"overfitting": {"load_best_model_at_end": True}}
    assert found["overfitting"].step == 40 and "since step 40" in found["overfitting"].message
    assert judged(*curves, exported_step=40) == {}
    assert judged(*curves, noise=0.4, count=25) == {}


def test_a_run_has_diverged_even_if_its_best_step_was_exported():
    assert list(judged([2.0, 1.2, 7, 7, 7, 7], exported_step=20)) == ["diverged"]


def test_a_few_held_out_examples_can_still_show_that_a_run_helped():
    clear, unclear = (
        judged(HEALTHY, count=12, held_out_intervals_before={"loss": [low, 3]})["too_few_held_out"].message
        for low in (1.5, 1.0)
    )
    assert "clearly helped" in clear and "too few to tell whether the run helped" in unclear


def test_a_longer_run_goes_on_exporting_its_best_epoch():
    auto = [AutoSetting("load_best_model_at_end", True, "")]
    found = settings_of(judged([4.3, 4.0, 3.72, 3.55, 3.5, 3.49], auto_settings=auto))
    assert found == {"still_improving": {"num_epochs": 6, "load_best_model_at_end": True}}


def test_a_classifier_overfits_only_if_it_also_gets_fewer_rows_right():
    curves = [2.0, 0.6, 0.5, 0.6, 0.7, 0.7], [2.0, 0.5, 0.2, 0.1, 0.05, 0.05]
    assert judged(*curves, accuracy=[0.2, 0.8, 0.85, 0.86, 0.87, 0.87]) == {}
    assert list(judged(*curves, accuracy=[0.2, 0.8, 0.85, 0.8, 0.8, 0.8])) == ["overfitting"]


@pytest.mark.parametrize(
    ("losses", "count"),
    [
        ([2.0, 9.0, 7.0, 6.5, 6.4, 6.4], 200),
        ([2.0, 9.0, 7.0, 6.5, 6.4, 6.4], 3),
        ([2.0, 9.0, 7.0, 6.5, 6.4, 6.4], 0),
        ([6.0, 2.0, 1.5, 5.0, 4.6, 4.5], 200),
        ([2.0, 1.5, 1.2, 1.1, math.nan, math.nan], 200),
    ],
)
def test_a_run_that_diverged_gets_that_verdict_alone_with_every_learning_rate_lowered(losses, count):
    spec = {"heads": [{"name": "a", "kind": "regression", "column": "a"}], "heads_learning_rate": 0.01}
    lower = {"learning_rate": 2e-5, "heads_learning_rate": 0.001}
    assert settings_of(judged(losses, count=count, spec=spec)) == {"diverged": lower}


def test_a_suggested_learning_rate_keeps_the_warm_up_that_auto_gave():
    found = judged([2.0, 9.0, 7.0, 6.5, 6.4, 6.4], auto_settings=[AutoSetting("warmup_ratio", 0.1, "")])
    assert settings_of(found) == {"diverged": {"learning_rate": 2e-5, "warmup_ratio": 0.1}}


def test_a_curriculums_harder_examples_are_not_divergence():
    rising = [1.0, 1.0, 1.5, 2.0, 2.5, 3.0]
    assert judged(HEALTHY, rising, spec={"curriculum": {}}) == {}
    assert judged(HEALTHY, rising, count=0, spec={"curriculum": {}, "eval_fraction": 0}) == {}


def test_no_gain_asks_for_a_higher_learning_rate_unless_the_training_data_was_memorised():
    flat = [2.0, 2.0, 1.999, 1.998, 1.998, 1.998]
    assert settings_of(judged(flat)) == {"no_better_than_base": {"learning_rate": 2e-3}}
    memorised = judged([2.0, 2.3, 2.3, 2.3, 2.3, 2.3], HEALTHY)
    assert settings_of(memorised) == {"no_better_than_base": {"learning_rate": 6e-5}}
    assert judged(flat, kind="images") == {}


@pytest.mark.parametrize(
    ("accuracy", "baseline", "count", "codes"),
    [
        (0.7, 0.7, 200, ["no_better_than_commonest_label"]),
        (0.72, 0.7, 200, ["no_better_than_commonest_label"]),
        (0.8, 0.7, 200, []),
        (0.8, 0.7, 40, ["too_few_held_out"]),
        (0.95, 0.95, 40, ["too_few_held_out"]),  # two rows have another label
    ],
)
def test_a_head_is_compared_with_the_commonest_label(accuracy, baseline, count, codes):
    found = judged(HEALTHY, count=count, accuracy=[accuracy] * 6, commonest_label_accuracy={"mood": baseline})
    assert list(found) == codes


def test_a_small_held_out_set_gets_no_other_verdict_and_is_enlarged_if_the_data_allows():
    overfitted = [2.0, 1.2, 1.0, 1.1, 1.3, 1.35], [2.0, 1.1, 0.7, 0.4, 0.2, 0.1]
    assert settings_of(judged(*overfitted, count=10)) == {"too_few_held_out": {"eval_fraction": 0.2}}
    assert settings_of(judged(*overfitted, count=4)) == {"too_few_held_out": {}}
    assert settings_of(judged(HEALTHY, count=10, spec={"eval_dataset_path": "e"})) == {"too_few_held_out": {}}


def test_a_run_that_stopped_early_says_where():
    found = judged([2.0, 1.0, 1.01, 1.02, 9, 9], steps=60, exported_step=20)
    assert settings_of(found) == {"stopped_early": {"max_steps": 60}}
    assert "step 60 of 100" in found["stopped_early"].message


@pytest.mark.parametrize("count", [20, 50])
def test_noise_in_a_small_held_out_set_seldom_gives_a_healthy_run_a_verdict(count):
    rng, false = np.random.default_rng(0), 0
    for _ in range(200):
        # Examples differ in difficulty, and each one's loss also moves by 15% between evaluations.
        losses = np.outer(HEALTHY, rng.lognormal(0, 0.4, count)) * rng.lognormal(0, 0.15, (6, count))
        noise = stats.sem(losses[-1]) * stats.t.ppf(0.975, count - 1)
        false += bool(judged(losses.mean(1).tolist(), HEALTHY, count=count, noise=noise))
    assert false <= 2


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The settings of a tiny encoder that learns which of two words a text has."""
    folder, rng = tmp_path_factory.mktemp("verdicts"), random.Random(0)
    words = rng.choices(["dog", "tea"], [2, 1], k=150)
    rows = [
        {"text": f"{word} {word} {tiny.sentence(rng, 3, 5)} {word}", "word": word, "luck": rng.choice("aab")}
        for word in words
    ]
    return {
        "base_model": tiny.save_model(folder / "bert", "bert"),
        "dataset_path": tiny.write_jsonl(folder / "rows.jsonl", rows),
        "heads": [{"name": "word", "kind": "classification", "column": "word"}],
        "eval_fraction": 0.4,
        "device": "cpu",
        "mixed_precision": "no",
        "batch_size": 16,
        "max_steps": 24,
        "eval_steps": 12,
        "learning_rate": 0.01,
        "micro_batch_tokens": 1024,
    }


def codes_of(report):
    return [verdict["code"] for verdict in report["verdicts"]]


def test_a_real_classifier_gets_no_verdict_unless_its_labels_are_random(classifier, tmp_path):
    assert loraworks.train(classifier, tmp_path / "healthy")["verdicts"] == []
    luck = {"heads": [{"name": "luck", "kind": "classification", "column": "luck"}], "max_steps": 6}
    report = loraworks.train(classifier | luck, tmp_path / "luck")
    assert codes_of(report) == ["no_better_than_commonest_label"]
    rows = tiny.read_jsonl(Path(classifier["dataset_path"]))
    (held_out,) = json.loads((tmp_path / "luck/data_report.json").read_text())["held_out_rows"].values()
    assert report["commonest_label_accuracy"] == {"luck": np.mean([rows[n]["luck"] == "a" for n in held_out])}


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"max_steps": 1, "warmup_steps": 1}, "no_better_than_base"),  # its one learning rate is 0
        ({"learning_rate": 1e-9, "early_stopping": {"patience": 1, "min_delta": 0.1}}, "stopped_early"),
    ],
)
def test_a_real_run_that_learns_nothing_says_so(settings, tmp_path, changes, code):
    job = settings | {"eval_fraction": 0.6, "eval_steps": 1, "max_steps": 5, "micro_batch_tokens": 2048}
    assert codes_of(loraworks.train(job | changes, tmp_path))[-1] == code


def test_a_real_run_is_still_improving_and_later_overfits_until_its_verdict_is_followed(settings, tmp_path):
    job = settings | {"method": "full", "rank": 16, "eval_fraction": 0.8, "lr_scheduler": "constant"}
    job |= {"eval_steps": 2, "max_steps": 4, "micro_batch_tokens": 2048}
    assert codes_of(loraworks.train(job, tmp_path)) == ["still_improving"]
    job |= {"eval_steps": 10, "max_steps": 50}
    (verdict,) = (report := loraworks.train(job, tmp_path, resume=True))["verdicts"]
    assert (verdict["code"], verdict["step"]) == ("overfitting", report["best_step"])
    assert loraworks.train(job | verdict["settings"], tmp_path, resume=True)["verdicts"] == []


def test_the_command_shows_a_real_divergence_with_the_option_to_try(settings, command, tmp_path):
    (config := tmp_path / "job.yaml").write_text(
        yaml.safe_dump(settings | {"learning_rate": 10, "method": "full", "rank": 16})
    )
    result = command("train", config, "--output", tmp_path / "run")
    assert result.status == 0
    assert "Verdict: The run diverged" in result.out and "Try --set learning_rate=1.0" in result.out
