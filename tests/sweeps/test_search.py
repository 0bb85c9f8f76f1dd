import math
from itertools import product

import pytest

from loraworks import SpecError
from loraworks.formats.sweep import Trial, best_trial, extended
from loraworks.spec.sweep import SweepSpec
from loraworks.sweeps.search import next_settings

SPEC = {"base_model": "m", "dataset_path": "d"}


def sweep_of(space=None, spec=None, **options):
    return SweepSpec.parse({"spec": SPEC | (spec or {}), "space": space or {}} | options).resolved()


def searched(sweep, loss_of, auto=None):
    trials = []
    while (settings := next_settings(sweep, trials)) is not None:
        assert next_settings(SweepSpec.parse(sweep.to_stored()), trials) == settings
        sweep.spec_with(settings)
        settings = settings or auto
        loss = loss_of(**settings)
        status = "failed" if loss is None else "completed"
        trials.append(Trial(number=len(trials) + 1, settings=settings, status=status, eval_loss=loss))
    return trials


@pytest.mark.parametrize(
    ("space", "spec", "param", "problem"),
    [
        ({"rank": [8, 16, 0]}, {}, "space.rank", "would give an invalid trial: rank"),
        ({"dropout": {"low": 0, "high": 1}}, {}, "space.dropout", "less than 1"),
        ({"rank": {"low": 1.5, "high": 8}}, {}, "space.rank", "integer"),
        ({"rank": [16, 8], "method": ["lora", "full"]}, {}, "space.rank", "cannot go with method=full"),
        (
            {"warmup_steps": [0, 0, 5], "warmup_ratio": [0, 0.1]},
            {},
            "space.warmup_ratio",
            "cannot go together",
        ),
        (
            {"warmup_steps": [0, 5], "warmup_ratio": ["auto", 0, 0.1]},
            {},
            "space.warmup_ratio",
            "cannot go together",
        ),
        ({"alpha": [8, 16]}, {"initial_adapter": "earlier"}, "space.alpha", "initial adapter"),
        ({"seed": [1, 2]}, {}, "space.seed", "cannot be varied"),
        ({"dpo_beta": [0.1, 1]}, {}, "space.dpo_beta", "cannot be varied"),
        ({"learning_rte": [1]}, {}, "space.learning_rte", 'Did you mean "learning_rate"'),
        ({"lr_scheduler": {"low": 0, "high": 1}}, {}, "space.lr_scheduler", "takes a list"),
        ({"alpha": {"low": 8, "high": 8}}, {}, "space.alpha", "below its high"),
        ({"weight_decay": {"low": 0, "high": 1, "log": True}}, {}, "space.weight_decay", "includes 0"),
        ({"rank": []}, {}, "space.rank", "a list of 1 to 32 values.* but it is empty"),
        ({"rank": {"min": 4, "max": 8}}, {}, "space.rank", "low: .* but it is a mapping with .* min, max"),
        ({"num_epochs": [1, 2]}, {"max_steps": 5}, "space.num_epochs", "no effect"),
        ({}, {"eval_fraction": 0}, "spec.eval_fraction", "held-out loss"),
    ],
)
def test_a_space_that_could_give_an_invalid_trial_is_refused_whole(space, spec, param, problem):
    with pytest.raises(SpecError, match=problem) as refused:
        sweep_of(space, spec)
    assert refused.value.param == param


def test_with_no_space_the_learning_rate_is_searched_and_the_best_one_is_approached():
    auto = {"learning_rate": 5e-4, "warmup_ratio": 0.1}
    trials = searched(
        sweep_of(trials=12), lambda learning_rate, **_: math.log10(learning_rate / 1e-3) ** 2, auto
    )
    assert {trial.settings["warmup_ratio"] for trial in trials} == {0.1}
    rates = [trial.settings["learning_rate"] for trial in trials]
    assert rates[:5] == [5e-4, 1.58e-3, 1.58e-4, 5e-3, 5e-5] and len(set(rates)) == 12
    assert 0.7e-3 < best_trial(trials).settings["learning_rate"] < 1.4e-3
    assert next_settings(sweep_of(spec={"learning_rate": 0.01}), []) == {"learning_rate": 0.01}


@pytest.mark.parametrize(("status", "expected"), [("running", None), ("failed", None), ("cancelled", {})])
def test_no_rate_is_chosen_before_a_run_has_resolved_auto(status, expected):
    assert next_settings(sweep_of(), [Trial(number=1, settings={}, status=status)]) == expected


def test_a_small_space_has_each_combination_once_even_if_trials_fail():
    space = {"rank": {"low": 1, "high": 3}, "learning_rate": ["1e-3", 0.001, 0.01], "use_dora": [False, True]}
    sweep = sweep_of(space, trials=50)
    trials = searched(sweep, lambda rank, learning_rate, use_dora: None if use_dora else rank)
    assert sweep.trials == 12
    assert sorted(tuple(t.settings.values()) for t in trials) == list(
        product([1, 2, 3], [0.001, 0.01], [0, 1])
    )


def test_a_curve_stays_short_and_takes_each_evaluation_once():
    curve = []
    for step in [*range(600), *range(500, 1001)]:  # it goes back to a checkpoint
        evaluated = step - step % 2
        curve = extended(curve, evaluated, 1000, 1 / (1 + evaluated / 2))
    assert 20 < len(curve) < 30 and curve == sorted(curve) and curve[-1] == (1, 1 / 501)
    assert all(loss == 1 / (1 + round(1000 * share) / 2) for share, loss in curve)
