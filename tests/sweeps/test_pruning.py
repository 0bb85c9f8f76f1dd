"""Whole sweeps on made-up curves."""

import math

import pytest

from loraworks.formats.sweep import Trial, best_trial, extended, rung_steps
from loraworks.jobs.local_sweep import _next_trial
from loraworks.spec.sweep import SweepSpec
from loraworks.sweeps.pruning import should_prune

STEPS = 30


def swept(loss_of, count=8, **options):
    """Sweep over the ranks 1 to `count`. `loss_of(rank, share)` is None where that trial fails."""
    spec = {"base_model": "m", "dataset_path": "d"}
    space = {"rank": list(range(1, count + 1))}
    sweep = SweepSpec.parse({"spec": spec, "space": space, "trials": count} | options).resolved()
    trials, evaluated = [], sorted({*rung_steps(STEPS), *range(6, STEPS + 1, 6)})
    while trial := _next_trial(sweep, trials):
        step = next(step for step in evaluated if not trial.curve or step / STEPS > trial.curve[-1][0])
        loss = loss_of(trial.settings["rank"], step / STEPS)
        trial = trial.model_copy(
            update={"curve": extended(trial.curve, step, STEPS, loss), "eval_loss": loss}
        )
        status = (
            "pruned" if should_prune(sweep, trial, trials) else "completed" if step == STEPS else "running"
        )
        trials[trial.number - 1] = trial.model_copy(update={"status": "failed" if loss is None else status})
    assert len(trials) == count and all(trial.has_ended for trial in trials)
    return trials


def runs_worth(trials):
    return sum(trial.curve[-1][0] for trial in trials if trial.curve)


def best_rank(trials):
    return best_trial(trials).settings["rank"]


@pytest.mark.parametrize("best", range(1, 9))
def test_eight_trials_cost_two_and_a_half_runs_wherever_the_best_is(best):
    trials = swept(lambda rank, share: 2 - share + abs(rank - best - 0.1) / 100)
    assert best_rank(trials) == best
    assert runs_worth(trials) < 2.5


@pytest.mark.parametrize("best", [5, 6, 7])
def test_a_slow_starter_wins_if_it_is_the_first_trial_or_near_the_top(best):
    def loss_of(rank, share):
        return 3 - rank / 100 if share < 0.3 else 2 - share + abs(rank - best) / 100

    assert best_rank(swept(loss_of)) == best


@pytest.mark.parametrize("late_loss", [None, 1.9])
def test_a_leader_that_fails_or_overfits_gives_way_to_the_next(late_loss):
    trials = swept(lambda rank, share: late_loss if rank == 8 and share > 0.7 else 2 - share - rank / 100)
    assert best_rank(trials) == 7


def test_a_later_group_is_compared_with_the_best_so_far():
    trials = swept(lambda rank, share: 2 - share + abs(math.log(rank / 10.1)), count=20)
    assert best_rank(trials) == 10 and runs_worth(trials) < 6


def test_without_pruning_every_trial_completes():
    assert runs_worth(swept(lambda rank, share: 2 - share + rank, count=10, prune=False)) == 10


@pytest.mark.parametrize(
    ("share", "loss", "is_pruned"), [(0.6, 1.5, True), (0.6, 1.3, False), (0.95, 9, False)]
)
def test_a_trial_past_the_last_rung_is_pruned_once_it_is_behind_a_completed_one(share, loss, is_pruned):
    sweep = SweepSpec.parse({"spec": {"base_model": "m", "dataset_path": "d"}})
    other = Trial(number=1, settings={}, status="completed", curve=[(0.2, 1.8), (1, 1)], eval_loss=1)
    own = Trial(number=2, settings={}, status="running", curve=[(share, loss)])
    assert should_prune(sweep, own, [other, own]) == is_pruned


def test_a_trial_whose_best_step_beats_the_completed_ones_is_not_pruned_for_overfitting_since():
    sweep = SweepSpec.parse({"spec": {"base_model": "m", "dataset_path": "d"}})
    other = Trial(number=1, settings={}, status="completed", curve=[(0.2, 1.05), (1, 1)], eval_loss=1)
    own = Trial(number=2, settings={}, status="running", curve=[(0.2, 0.9), (0.5, 1.1)])
    assert not should_prune(sweep, own, [other, own])


def test_every_length_of_run_is_evaluated_where_it_reaches_a_rung():
    for total in range(2, 400):
        curve = extended([], min(rung_steps(total)), total, 1.0)
        assert Trial(number=1, settings={}, status="running", curve=curve, next_rung=0).is_waiting
        curve = extended(curve, max(rung_steps(total)), total, 1.0)
        assert Trial(number=1, settings={}, status="running", curve=curve, next_rung=1).is_waiting
