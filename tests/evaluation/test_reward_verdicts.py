"""The verdicts on GRPO runs, on made-up curves. tests/tasks/text/test_grpo.py has real ones."""

import numpy as np
import pytest

from loraworks import Spec
from loraworks.evaluation.reward_verdicts import reward_verdicts
from loraworks.evaluation.verdicts import Curves
from loraworks.formats.plan import PlanReport
from loraworks.formats.report import RunReport

BASE = {"base_model": "m", "dataset_path": "d", "learning_rate": 1e-4, "max_steps": 100}
BASE |= {"grader": {"type": "pattern", "pattern": "a"}}
HEALTHY, FLAT, COLLAPSE = (
    [0.1, 0.4, 0.6, 0.7, 0.72, 0.7],
    [0.1, 0.1, 0.13, 0.1, 0.09, 0.14],
    [0.1, 0.5, 0.7, 0.7, 0.1, 0],
)


def judged(rewards, *, count=200, no_signal=0.3, truncated=0.0, exported=100, spec=None):
    """Judge a run of 100 steps. Its rewards are given at the steps 0, 20, ..., 100, and are known to 0.05."""
    training = np.interp(range(1, 101), range(0, 101, 20), rewards) + np.random.default_rng(0).normal(
        0, 0.1, 100
    )
    usual = {"loss": 0.0, "learning_rate": 1.0, "no_signal_share": no_signal, "truncated_share": truncated}
    lines = [usual | {"step": step, "reward": reward} for step, reward in enumerate(training, 1)]
    for step in range(20, 101, 20) if count else ():
        lines[step - 1] |= {"eval_loss": -rewards[step // 20], "eval_reward": rewards[step // 20]}
    held_out = {}
    for when, reward in (("before", rewards[0]), ("after", rewards[exported // 20])):
        held_out[f"held_out_{when}"] = {"reward": reward} if count else {}
        held_out[f"held_out_intervals_{when}"] = {"reward": [reward - 0.05, reward + 0.05]} if count else {}
    settings = BASE | ({} if count else {"eval_fraction": 0}) | (spec or {})
    report = RunReport.model_construct(
        spec=Spec.parse(settings).model_dump(mode="json"),
        plan=PlanReport.model_construct(total_steps=100),
        steps=100,
        stopped_early=False,
        training_examples=900,
        held_out_examples=count,
        best_step=20 * (1 + int(np.argmax(rewards[1:]))),
        exported_step=exported,
        **held_out,
    )
    found = reward_verdicts(report, Curves.of(lines))
    for verdict in found:
        Spec.parse(settings | verdict.settings)
    return {verdict.code: verdict.settings for verdict in found}


@pytest.mark.parametrize(
    ("rewards", "how", "expected"),
    [
        (HEALTHY, {}, {}),
        (HEALTHY, {"no_signal": 0.9}, {}),  # most prompts have been mastered
        (HEALTHY, {"count": 0}, {}),
        (FLAT, {"count": 0}, {}),
        (HEALTHY, {"count": 5}, {"too_few_held_out": {"eval_fraction": 0.03}}),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], {}, {"still_improving": {"max_steps": 200}}),
        (FLAT, {}, {"no_better_than_base": {"learning_rate": 3e-4}}),
        (FLAT, {"no_signal": 0.9}, {"no_better_than_base": {"num_generations": 16}}),
        (FLAT, {"no_signal": 1.0}, {"no_reward_signal": {}}),
        (HEALTHY, {"truncated": 0.6}, {"answers_truncated": {"max_completion_tokens": 1024}}),
        (COLLAPSE, {}, {"reward_collapsed": {"learning_rate": 3e-5, "load_best_model_at_end": True}}),
        (COLLAPSE, {"exported": 40}, {}),
        (HEALTHY[::-1], {}, {"reward_collapsed": {"learning_rate": 3e-5, "load_best_model_at_end": True}}),
        ([0.5, 0.4, 0.3, 0.2, 0.1, 0], {}, {"reward_collapsed": {"learning_rate": 3e-5}}),
        (COLLAPSE, {"count": 0}, {"reward_collapsed": {"learning_rate": 3e-5}}),
        (COLLAPSE, {"count": 0, "spec": {"curriculum": {}}}, {}),
    ],
    ids=str,
)
def test_each_fault_gets_its_verdict_and_a_healthy_run_none(rewards, how, expected):
    assert judged(rewards, **how) == expected
