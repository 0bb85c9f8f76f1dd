"""Which of a sweep's trials go on, by successive halving. Each decision is a pure function of the trials.

Trials run in groups. Each pauses at the first rung, a tenth of its steps, and the best few go on to the
second. Only the best there goes on to the end. The others stay paused until it has, and are pruned if they
are behind it. So if it overfits or fails, another takes its place.
"""

import math
from collections.abc import Sequence

import numpy as np
import optuna

from loraworks.formats.sweep import LAST_PRUNED_SHARE, RUNGS, Trial, best_trial
from loraworks.spec.sweep import SweepSpec

optuna.logging.set_verbosity(optuna.logging.WARNING)

OTHER_DATA = "The data has changed since the sweep began, so its trials could not be compared."
_SMALLEST_GROUP = 8
_PROMOTED = 3 / 8  # the share of a group that goes on from the first rung


def has_other_data(trial: Trial, trials: Sequence[Trial]) -> bool:
    """Say whether the data has changed during the sweep, so that this trial's loss cannot be compared."""
    completed_first = sorted(trials, key=lambda each: each.status != "completed")
    first = next((each.data_fingerprint for each in completed_first if each.data_fingerprint), None)
    return trial.data_fingerprint not in (None, first)


def first_rung(sweep: SweepSpec) -> int:
    """Return a new trial's `next_rung`."""
    return 0 if sweep.prune and sweep.trials > 1 else len(RUNGS)


def group_has_room(sweep: SweepSpec, trials: Sequence[Trial]) -> bool:
    """Say whether a new trial could still be compared with those that are under way."""
    group = [trial for trial in trials if not trial.has_ended]
    has_not_begun = all(trial.next_rung == first_rung(sweep) for trial in group)
    return has_not_begun and len(group) < max(_SMALLEST_GROUP, sweep.max_parallel)


def decided(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that are pruned or go on, as they then are. Call it when no trial can be added.

    There are none until the whole group is waiting, and then there is always at least one.
    """
    group = [trial for trial in trials if not trial.has_ended]
    if not group or not all(trial.is_waiting for trial in group):
        return []
    group.sort(key=lambda trial: (-trial.next_rung, _loss_at_rung(trial)))
    if group[0].next_rung == 0:
        # Early losses favour high learning rates, so the first trial, the likeliest to be good, goes on too.
        best = group[: max(2, math.ceil(_PROMOTED * len(group)))]
        return [_promoted(trial) for trial in group if trial in best or trial.number == 1]
    if behind := [trial for trial in group if _is_behind(trial, trials)]:
        return [trial.model_copy(update={"status": "pruned"}) for trial in behind]
    return [_promoted(group[0])]


def should_prune(sweep: SweepSpec, trial: Trial, trials: Sequence[Trial]) -> bool:
    """Say whether a trial that has left the last rung has since fallen behind a completed one."""
    is_on_its_own = sweep.prune and trial.next_rung == len(RUNGS) and trial.curve
    return bool(is_on_its_own) and trial.curve[-1][0] <= LAST_PRUNED_SHARE and _is_behind(trial, trials)


def _promoted(trial: Trial) -> Trial:
    return trial.model_copy(update={"next_rung": trial.next_rung + 1})


def _loss_at_rung(trial: Trial) -> float:
    return next(loss for share, loss in trial.curve if share >= RUNGS[trial.next_rung])


def _is_behind(trial: Trial, trials: Sequence[Trial]) -> bool:
    share, loss = trial.curve[-1]
    best = best_trial(trials)
    if best and min(each for _, each in trial.curve) < (best.eval_loss or 0):
        return False  # it would win by exporting its best step
    study = optuna.create_study(pruner=optuna.pruners.PercentilePruner(0, n_startup_trials=1))
    for other in trials:
        if other.status == "completed" and other.curve and other.eval_loss is not None:
            shares, losses = zip(*other.curve, strict=True)
            # What its result lost by overfitting counts against it, so that slower trials get a chance.
            to_beat = float(np.interp(share, shares, losses)) + max(0, other.eval_loss - min(losses))
            study.add_trial(
                optuna.trial.create_trial(value=other.eval_loss, intermediate_values={0: to_beat})
            )
    asked = study.ask()
    asked.report(loss, 0)
    return asked.should_prune()
