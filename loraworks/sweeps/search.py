"""Choosing the settings of a sweep's next trial.

It is a pure function of the trials so far. Optuna's study is built anew in memory each time, so it needs no
storage of its own, and a sweep that is resumed chooses as an unbroken one would.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from loraworks.formats.sweep import Trial
from loraworks.spec.sweep import VARIABLE, Range, SweepSpec

optuna.logging.set_verbosity(optuna.logging.WARNING)

# With one setting, the first trials are at these eighths of its range. The middle is the best guess.
_FIRST_EIGHTHS = (4, 6, 2, 8, 0, 5, 3, 7)
_RANDOM_TRIALS = 4  # before the sampler learns from the results
_DRAWS = 20  # to find settings that have not been tried

Values = list[Any] | Range


def next_settings(sweep: SweepSpec, trials: Sequence[Trial]) -> dict[str, Any] | None:
    """Return the next trial's settings, or None if the sweep has had all of its trials or has to wait."""
    if len(trials) >= sweep.trials:
        return None
    if not sweep.space:  # the first trial is then the spec itself, and tells what `auto` is
        if not (known := [trial for trial in trials if trial.settings]):
            return {} if all(trial.status == "cancelled" for trial in trials) else None
        sweep, trials = sweep.around(known[0].settings), known
    tried = [trial.settings for trial in trials]
    candidates = chain(_first_settings(sweep), _sampled(sweep, trials), _grid(sweep))
    return next((settings for settings in candidates if settings not in tried), None)


def _varied(sweep: SweepSpec) -> list[str]:
    return [name for name, values in sweep.space.items() if isinstance(values, Range) or len(values) > 1]


def _first_settings(sweep: SweepSpec) -> Iterator[dict[str, Any]]:
    for eighths in _FIRST_EIGHTHS if len(_varied(sweep)) == 1 else _FIRST_EIGHTHS[:1]:
        yield {name: _value_at(name, values, eighths) for name, values in sweep.space.items()}


def _value_at(name: str, values: Values, eighths: int) -> Any:
    if isinstance(values, list):
        return _in_order(values)[round(eighths / 8 * (len(values) - 1))]
    spaced = np.geomspace if values.is_log else np.linspace
    return _value_of(name, values, float(spaced(values.low, values.high, 9)[eighths]))


def _sampled(sweep: SweepSpec, trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    """Yield what Optuna's TPE sampler suggests, given how the trials have fared."""
    seed = (sweep.spec.seed + len(trials)) % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
    study = optuna.create_study(sampler=sampler)
    distributions = {name: _distribution(name, values) for name, values in sweep.space.items()}
    for trial in trials:
        params = {name: _parameter_of(sweep.space[name], value) for name, value in trial.settings.items()}
        study.add_trial(create_trial(params=params, distributions=distributions, **_outcome(trial)))
    for _ in range(_DRAWS):
        params = study.ask(distributions).params
        yield {name: _value_of(name, values, params[name]) for name, values in sweep.space.items()}


def _outcome(trial: Trial) -> dict[str, Any]:
    if trial.status == "completed":
        return {"state": TrialState.COMPLETE, "value": trial.eval_loss}
    if not (trial.has_ended or trial.is_waiting):
        return {"state": TrialState.RUNNING}
    # Optuna ignores failures. As a pruned trial with no loss, one ranks last, so its like is avoided.
    curve = trial.curve if trial.status == "pruned" or trial.is_waiting else []
    losses = {round(1000 * share): loss for share, loss in curve}
    return {"state": TrialState.PRUNED, "intermediate_values": losses}


def _grid(sweep: SweepSpec) -> Iterator[dict[str, Any]]:
    """Yield points of the space in order, for when the sampler keeps repeating itself."""

    def points(name: str, values: Values) -> list[Any]:
        if isinstance(values, list):
            return values
        return [_value_of(name, values, at) for at in np.linspace(values.low, values.high, sweep.trials)]

    for point in product(*(points(name, values) for name, values in sweep.space.items())):
        yield dict(zip(sweep.space, point, strict=True))


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _in_order(values: list[Any]) -> list[Any]:
    return sorted(values) if _are_numbers(values) else values


def _distribution(name: str, values: Values) -> BaseDistribution:
    """A list is searched by index. If it has numbers, neighbours are taken to be alike."""
    if isinstance(values, list):
        last = len(values) - 1
        return IntDistribution(0, last) if _are_numbers(values) else CategoricalDistribution(range(last + 1))
    if VARIABLE[name] is int:
        return IntDistribution(int(values.low), int(values.high), log=values.is_log)
    return FloatDistribution(values.low, values.high, log=values.is_log)


def _parameter_of(values: Values, value: Any) -> Any:
    return _in_order(values).index(value) if isinstance(values, list) else value


def _value_of(name: str, values: Values, parameter: Any) -> Any:
    if isinstance(values, list):
        return _in_order(values)[parameter]
    if VARIABLE[name] is int:
        return math.floor(parameter + 0.5)
    return min(max(float(f"{parameter:.3g}"), values.low), values.high)  # a number that a person would type
