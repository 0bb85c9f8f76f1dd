"""The verdicts on a run that learnt from rewards, whose training loss says nothing about how it went.

A change in reward counts only if it is larger than the noise in both of the rewards that are compared.
"""

import math
from statistics import fmean

import numpy as np

from loraworks.evaluation.verdicts import (
    Curves,
    has_enough_held_out,
    scaled_learning_rates,
    stopped_early,
    too_few_held_out,
    train_for_longer,
)
from loraworks.formats.report import RunReport, Verdict
from loraworks.spec.job import MAX_COMPLETION_TOKENS, MAX_GENERATIONS

_MOSTLY_TRUNCATED = 0.5
_LITTLE_SIGNAL = 0.8  # the share of groups whose rewards are all equal
_STEPS_IN_A_QUARTER = 5  # the fewest whose mean reward is compared with another's
_STANDARD_ERRORS = 4


def reward_verdicts(report: RunReport, curves: Curves) -> list[Verdict]:
    """Return the run's verdicts, the most serious first. A healthy run has none."""
    truncated = _mostly_truncated(report, curves)
    if all(share == 1 for share in curves.no_signal_shares):
        return list(filter(None, [_no_signal(report, curves), truncated]))
    if has_enough_held_out(report):
        failing = _held_out_reward_fell(report, curves) or _no_better_than_base(report, curves)
        found = [failing, truncated, None if failing else _still_improving(report, curves)]
    else:
        found = [_training_reward_fell(report, curves), truncated, too_few_held_out(report)]
    return list(filter(None, [*found, stopped_early(report)]))


def _last_quarter(values: list[float]) -> list[float]:
    return values[-max(1, len(values) // 4) :]


def _noise(report: RunReport) -> float:
    """Return the smallest difference between two held-out rewards that is not chance."""
    intervals = report.held_out_intervals_before, report.held_out_intervals_after
    return math.hypot(*((high - low) / 2 for low, high in (each.get("reward", (0, 0)) for each in intervals)))


def _no_signal(report: RunReport, curves: Curves) -> Verdict:
    ending = (
        f"It stopped at step {report.steps} of {report.plan.total_steps}. " if report.stopped_early else ""
    )
    return Verdict(
        code="no_reward_signal",
        message="The run learnt nothing, because all the answers to a prompt always got the same reward, "
        f"{fmean(curves.rewards):.3g} on average. {ending}Read the graded answers. If the grader is right "
        "and they are all wrong, add easier prompts, give partial credit, or first train on a few good "
        "answers. If they are all right, add harder prompts.",
        settings={},
        step=report.steps,
    )


def _mostly_truncated(report: RunReport, curves: Curves) -> Verdict | None:
    share, limit = fmean(_last_quarter(curves.truncated_shares)), report.spec["max_completion_tokens"]
    if share <= _MOSTLY_TRUNCATED:
        return None
    return Verdict(
        code="answers_truncated",
        message=f"At the end of the run, {share:.0%} of the answers reached their limit of tokens, so they "
        "were graded unfinished. Raise the limit, or have the grader reward answers that end.",
        settings={"max_completion_tokens": min(2 * limit, MAX_COMPLETION_TOKENS)},
    )


def _fell(report: RunReport, what: str, step: int, more_settings: dict[str, bool]) -> Verdict:
    return Verdict(
        code="reward_collapsed",
        message=f"The run got worse: {what}. Try a lower learning rate, or set kl_weight to keep the model "
        "near the one that it started from.",
        settings=scaled_learning_rates(report, 0.3) | more_settings,
        step=step,
    )


def _held_out_reward_fell(report: RunReport, curves: Curves) -> Verdict | None:
    earlier = {step: each["reward"] for step, each in curves.held_out.items() if step < report.exported_step}
    rewards, after = {0: report.held_out_before["reward"], **earlier}, report.held_out_after["reward"]
    best = max(rewards, key=rewards.__getitem__)
    if rewards[best] - after <= _noise(report):
        return None
    what = f"its held-out reward fell from {rewards[best]:.3g} at step {best} to {after:.3g}"
    return _fell(report, what, best, {"load_best_model_at_end": True} if best else {})


def _training_reward_fell(report: RunReport, curves: Curves) -> Verdict | None:
    """Unless the order is random, later prompts may simply be harder."""
    rewards, width = np.array(curves.rewards), len(curves.rewards) // 4
    if width < _STEPS_IN_A_QUARTER or not report.spec["shuffle"] or report.spec["curriculum"]:
        return None
    means = np.convolve(rewards, np.ones(width) / width, "valid")
    # Neighbouring steps differ by noise alone, and by as much as two means do, times the root of their width.
    if means.max() - means[-1] <= _STANDARD_ERRORS * np.diff(rewards).std() / math.sqrt(width):
        return None
    step = int(means.argmax()) + width
    return _fell(
        report, f"its reward fell from {means.max():.3g} near step {step} to {means[-1]:.3g}", step, {}
    )


def _no_better_than_base(report: RunReport, curves: Curves) -> Verdict | None:
    before, after = report.held_out_before["reward"], report.held_out_after["reward"]
    if after - before > _noise(report):
        return None
    if (share := fmean(curves.no_signal_shares)) >= _LITTLE_SIGNAL:
        advice = f"In {share:.0%} of the groups, all answers got the same reward. Try larger groups."
        settings = {"num_generations": min(2 * report.spec["num_generations"], MAX_GENERATIONS)}
    else:
        advice, settings = "Try a higher learning rate, or more steps.", scaled_learning_rates(report, 3)
    return Verdict(
        code="no_better_than_base",
        message="The result is not clearly better than the model that it started from: its held-out reward "
        f"went from {before:.3g} to {after:.3g}. {advice}",
        settings=settings,
    )


def _still_improving(report: RunReport, curves: Curves) -> Verdict | None:
    step, _ = curves.last_stretch()
    if report.stopped_early or not 0 < step < (report.best_step or 0):
        return None
    then, after = curves.held_out[step]["reward"], report.held_out_after["reward"]
    if after - then <= _noise(report):
        return None
    return train_for_longer(report, f"held-out reward rose from {then:.3g} at step {step} to {after:.3g}")
