"""The verdicts on a finished run: what its curves show to be wrong, and which settings to try next.

They are a pure function of the report and the curves. A change in the held-out loss counts only if it is
larger than that loss's confidence interval, so that noise gives no verdict.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any, Self

from loraworks.formats.report import RunReport, Verdict
from loraworks.formats.stored import Metrics

_ENOUGH_HELD_OUT = 20
_ENOUGH_OF_OTHER_LABELS = 10  # held-out examples, beside those with the most common label
_LARGEST_EVAL_FRACTION = 0.25
# These are shares of a loss.
_NO_GAIN = 0.01
_CLEAR_CHANGE = 0.03
_TRAINING_CHANGE = 0.1  # a training loss is noisier, as each step has other examples
# A run's last stretch has this share of the sum of its learning rates. It is measured in that way because
# a schedule that decays makes every curve flat at the end.
_LAST_STRETCH = 0.25
_LATE_GAIN = 0.1  # the share of the whole gain that a run which is still improving makes in that stretch
_NEAR_THE_BASELINE = 0.1  # in accuracy
_FAR_LESS_LIKELY = 5  # a factor of perplexity
_HIGH_LEARNING_RATE = {"lora": 2e-3, "full": 2e-4}
_LEARNING_RATES = ("learning_rate", "heads_learning_rate", "modules_learning_rate")


@dataclass(frozen=True)
class Curves:
    """What the verdicts need of `metrics.jsonl`. A loss that was not finite is infinity here."""

    losses: list[float] = field(default_factory=list)  # of steps 1, 2, ...
    learning_rates: list[float] = field(default_factory=list)
    held_out: dict[int, Metrics] = field(default_factory=dict)  # by step
    # Only a run that learns from rewards has these, for each step.
    rewards: list[float] = field(default_factory=list)
    no_signal_shares: list[float] = field(default_factory=list)
    truncated_shares: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, lines: Iterable[Metrics]) -> Self:
        curves = cls()
        for line in lines:
            curves.losses.append(_finite_or_infinity(line["loss"]))
            curves.learning_rates.append(line["learning_rate"])
            if "reward" in line:
                curves.rewards.append(line["reward"])
                curves.no_signal_shares.append(line["no_signal_share"])
                curves.truncated_shares.append(line["truncated_share"])
            if "eval_loss" in line:
                metrics = {k.removeprefix("eval_"): v for k, v in line.items() if k.startswith("eval_")}
                curves.held_out[line["step"]] = metrics | {"loss": _finite_or_infinity(metrics["loss"])}
        return curves

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls.of(map(json.loads, file))

    def loss_around(self, step: int) -> float:
        """Return the median training loss of the tenth of the run that ends at this step."""
        width = max(3, len(self.losses) // 10)
        return median(self.losses[max(0, step - width) : max(step, width)])

    def last_stretch(self) -> tuple[int, float]:
        """Return the evaluated step at which the run's last stretch starts, or 0 if there is none.

        It starts at an evaluation, so it may be longer than it should. The second number says by what factor.
        """
        summed = list(accumulate(self.learning_rates))
        earlier = [step for step in self.held_out if summed[step - 1] <= (1 - _LAST_STRETCH) * summed[-1]]
        step = max(earlier, default=0) if summed[-1] else 0
        return step, (1 - summed[step - 1] / summed[-1]) / _LAST_STRETCH if step else 0


def _finite_or_infinity(loss: float | None) -> float:
    return loss if loss is not None and math.isfinite(loss) else math.inf


def verdicts(report: RunReport, curves: Curves) -> list[Verdict]:
    """Return the run's verdicts, the most serious first. A healthy run has none."""
    if diverged := _diverged(report, curves):
        return [diverged]  # it is the cause of whatever else is wrong
    found = [stopped_early(report)]
    # A diffusion model's held-out loss says little about its images, and hardly moves in a good run.
    if not report.is_image_run:
        if too_few := too_few_held_out(report):
            found.append(too_few)
        elif has_enough_held_out(report):
            failings = [_overfitting(report, curves), *_against_commonest_label(report)]
            if not any(failings):  # either of those says more than this would
                failings.append(_no_better_than_base(report, curves))
            found = [*failings, _still_improving(report, curves), *found]
    return list(filter(None, [_chosen_answers_unlikely(report), *found]))


def has_enough_held_out(report: RunReport) -> bool:
    return (report.held_out_examples or 0) >= _ENOUGH_HELD_OUT


def _before_and_after(report: RunReport) -> tuple[float, float]:
    return _finite_or_infinity(report.eval_loss_before), _finite_or_infinity(report.eval_loss_after)


def _least_clear_change(report: RunReport) -> float:
    """Return the smallest change in the held-out loss that is neither noise nor too small to matter."""
    _, after = _before_and_after(report)
    _, high = report.held_out_intervals_after.get("loss", (after, after))
    return max(high - after, _CLEAR_CHANGE * abs(after))


def scaled_learning_rates(report: RunReport, factor: float) -> dict[str, Any]:
    rates = {name: float(f"{rate * factor:.2g}") for name in _LEARNING_RATES if (rate := report.spec[name])}
    # An explicit learning rate would turn off the warm-up that `auto` gave.
    return rates | _given_by_auto(report, "warmup_ratio")


def _given_by_auto(report: RunReport, setting: str) -> dict[str, Any]:
    auto = (each for each in report.auto_settings if each.setting == setting and each.value)
    return {each.setting: each.value for each in auto}


def _is_learning_rate_high(report: RunReport) -> bool:
    return report.spec["learning_rate"] >= _HIGH_LEARNING_RATE[report.spec["method"]]


def _rise_since_best(report: RunReport, curves: Curves, step: int) -> int | None:
    """Return the step with the lowest held-out loss, if this later step is clearly worse than it."""
    best, held_out = report.best_step or 0, curves.held_out
    if not has_enough_held_out(report) or not {best, step} <= held_out.keys() or best >= step:
        return None
    return best if held_out[step]["loss"] - held_out[best]["loss"] > _least_clear_change(report) else None


def _diverged(report: RunReport, curves: Curves) -> Verdict | None:
    losses, (before, after) = curves.losses, _before_and_after(report)
    start, end = losses[0], curves.loss_around(len(losses))
    if len(losses) in curves.held_out:  # the run is judged by its end, even if an earlier step was exported
        after = curves.held_out[len(losses)]["loss"]
    if report.held_out_examples:
        start, is_confirmed = max(start, before), after > before
    else:  # unless the order is random, later examples may simply be harder
        is_confirmed = report.spec["shuffle"] and not report.spec["curriculum"] and len(losses) >= 6
    best = _rise_since_best(report, curves, len(losses))
    if math.isinf(end) or (report.held_out_examples and math.isinf(after)):
        what = "its loss was not finite at the end"
    elif is_confirmed and min(losses[len(losses) // 2 :]) > start + _TRAINING_CHANGE * abs(start):
        what = f"its training loss rose from {losses[0]:.3g} to {end:.3g}"
    elif best and not report.spec["curriculum"] and _rose_for_good(losses, best):
        what = f"its training and held-out losses both rose after step {best}"
    else:
        return None
    return Verdict(
        code="diverged",
        message=f"The run diverged: {what}. Try a lower learning rate.",
        settings=scaled_learning_rates(report, 0.1),
    )


def _rose_for_good(losses: Sequence[float], step: int) -> bool:
    """Say whether all of the last training losses are well above the usual one up to this step."""
    width = max(3, len(losses) // 10)
    earlier = median(losses[max(0, step - width) : step])
    return min(losses[-width:]) > earlier + _TRAINING_CHANGE * abs(earlier)


def too_few_held_out(report: RunReport) -> Verdict | None:
    count = report.held_out_examples or 0
    if count >= _ENOUGH_HELD_OUT or (not count and report.spec["eval_fraction"] == 0):
        return None
    low_before, _ = report.held_out_intervals_before.get("loss", (None, None))
    _, high_after = report.held_out_intervals_after.get("loss", (None, None))
    examples = f"{count} held-out example{' is' if count == 1 else 's are'} too few to tell"
    if low_before is not None and high_after is not None and high_after < low_before:
        problem = f"The run clearly helped, but {examples} whether it overfits or could gain more."
    else:
        problem = f"{examples} whether the run helped."
    return _needs_more_held_out(report, problem, wanted=_ENOUGH_HELD_OUT)


def _needs_more_held_out(report: RunReport, problem: str, wanted: int) -> Verdict:
    total = (report.held_out_examples or 0) + (report.training_examples or 0)
    fraction, settings = math.ceil(100 * wanted / max(1, total)) / 100, {}
    if report.spec["eval_dataset_path"] or report.spec["eval_dataset_id"]:
        advice = f"Give the held-out file at least {wanted} rows."
    elif fraction <= _LARGEST_EVAL_FRACTION:
        advice, settings = "Hold out more of the data.", {"eval_fraction": fraction}
    else:
        advice = f"Add data, or give a validation file (eval_dataset_path) of at least {wanted} other rows."
    return Verdict(code="too_few_held_out", message=f"{problem} {advice}", settings=settings)


def _overfitting(report: RunReport, curves: Curves) -> Verdict | None:
    if not (best := _rise_since_best(report, curves, report.exported_step)):
        return None
    then, now = curves.held_out[best], report.held_out_after
    # A classifier's loss often rises as it grows more confident, while it still gets more rows right.
    scores = [name for name in now if name.startswith(("accuracy/", "f1/"))]
    if scores and "perplexity" not in now and all(now[name] >= then[name] for name in scores):
        return None
    return Verdict(
        code="overfitting",
        message=f"The run has been overfitting since step {best}: its held-out loss rose from "
        f"{then['loss']:.3g} there to {now['loss']:.3g} at the end. Export the best step, or add data.",
        settings={"load_best_model_at_end": True},
        step=best,
    )


def _chosen_answers_unlikely(report: RunReport) -> Verdict | None:
    """A preference loss can fall while the better and the worse answers both become nonsense."""
    is_kto = "good_loss/kto" in report.held_out_before
    metric, answers = ("good_loss/kto", "good") if is_kto else ("chosen_loss/preference", "chosen")
    before, after = (each.get(metric) for each in (report.held_out_before, report.held_out_after))
    if before is None or after is None or after - before <= math.log(_FAR_LESS_LIKELY):
        return None
    return Verdict(
        code="chosen_answers_unlikely",
        message=f"The model has made the {answers} answers far less likely too: their held-out loss for "
        f"each token rose from {before:.3g} to {after:.3g}. Read its answers. If they have become worse, "
        "try a lower learning rate, or set next_token_weight.",
        settings=scaled_learning_rates(report, 0.3),
    )


def _no_better_than_base(report: RunReport, curves: Curves) -> Verdict | None:
    before, after = _before_and_after(report)
    if after < before - _NO_GAIN * abs(before):
        return None
    first, last = curves.loss_around(0), curves.loss_around(len(curves.losses))
    memorised = last < first - _TRAINING_CHANGE * abs(first) and after > before + _NO_GAIN * abs(before)
    if memorised or after > before + _least_clear_change(report) or _is_learning_rate_high(report):
        factor, advice = 0.3, "Try a lower learning rate, and check that the held-out data is like the rest."
    else:
        factor, advice = 10, "Try a higher learning rate."
    return Verdict(
        code="no_better_than_base",
        message=f"The result is no better than the model that it started from: its held-out loss went from "
        f"{before:.3g} to {after:.3g}. {advice}",
        settings=scaled_learning_rates(report, factor),
    )


def _against_commonest_label(report: RunReport) -> Iterator[Verdict]:
    count = report.held_out_examples or 0
    for head, baseline in (report.commonest_label_accuracy or {}).items():
        accuracy = report.held_out_after[f"accuracy/{head}"]
        low, high = report.held_out_intervals_after.get(f"accuracy/{head}", (accuracy, accuracy))
        if low > baseline:
            continue
        compared = (
            f"its held-out accuracy is {accuracy:.1%}, and always giving the most common label scores "
            f"{baseline:.1%}"
        )
        has_others = (1 - baseline) * count >= _ENOUGH_OF_OTHER_LABELS
        if has_others and (accuracy <= baseline or high <= baseline + _NEAR_THE_BASELINE):
            direction, factor = ("lower", 0.3) if _is_learning_rate_high(report) else ("higher", 5)
            yield Verdict(
                code="no_better_than_commonest_label",
                message=f"The head {head} is no better than a constant answer: {compared}. Try a {direction} "
                "learning rate, and check the labels.",
                settings=scaled_learning_rates(report, factor),
            )
        else:
            problem = f"There are too few held-out examples to tell whether the head {head} has learnt:"
            yield _needs_more_held_out(report, f"{problem} {compared}.", wanted=2 * count)


def _still_improving(report: RunReport, curves: Curves) -> Verdict | None:
    step, length = curves.last_stretch()
    # The last evaluations of a decaying schedule are nearly equal, so any of them may be the best.
    has_risen = _rise_since_best(report, curves, report.steps)
    if report.stopped_early or has_risen or not 0 < step < (report.best_step or 0):
        return None
    (before, after), then = _before_and_after(report), curves.held_out[step]["loss"]
    noise = _least_clear_change(report)
    if then - after <= max(noise, noise / 2 + length * _LATE_GAIN * (before - after)):
        return None
    return train_for_longer(report, f"held-out loss fell from {then:.3g} at step {step} to {after:.3g}")


def train_for_longer(report: RunReport, gain: str) -> Verdict:
    name = "max_steps" if report.spec["max_steps"] else "num_epochs"
    length = 2 * report.spec[name]
    return Verdict(
        code="still_improving",
        message=f"The run was still improving when it ended: its {gain} at step {report.exported_step}. "
        "Train for longer.",
        # With an explicit length, the best epoch would no longer be exported.
        settings={name: int(length) if length % 1 == 0 else length}
        | _given_by_auto(report, "load_best_model_at_end"),
    )


def stopped_early(report: RunReport) -> Verdict | None:
    if not report.stopped_early:
        return None
    return Verdict(
        code="stopped_early",
        message=f"The run stopped early, at step {report.steps} of {report.plan.total_steps}, because its "
        f"held-out {report.held_out_measure} no longer improved. Step {report.exported_step} was exported. A "
        "run that is planned to be this short may end better, since its schedule then runs to the end.",
        settings={"max_steps": report.steps},
        step=report.steps,
    )
