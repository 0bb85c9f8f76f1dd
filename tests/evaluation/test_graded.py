"""A grader as an evaluation, against answers from stock transformers and PEFT."""

import numpy as np
import pytest
from rapidfuzz import fuzz
from scipy import stats

import loraworks
from loraworks.evaluation.files import check_evaluations
from tests.chat.stock import greedy, talkative, user
from tests.support import tiny

ROWS = [
    {"question": row["messages"][0]["content"], "gold": "tea dog", "n": 6} for row in tiny.conversations(6)
]
HAS_GOLD = {"type": "string_check", "operation": "like", "reference": "{{item.gold}}"}


def closeness(sample, item):
    return fuzz.ratio(sample["output_text"], item["gold"]) / 100


def spec_of(tmp_path, rows=ROWS, **evaluation):
    path = tiny.write_jsonl(tmp_path / "exam.jsonl", rows)
    return {"evaluations": [{"kind": "grader", "path": path, "max_new_tokens": 6} | evaluation]}


def test_the_mean_reward_and_the_rows_are_those_of_each_models_greedy_answers(settings, tmp_path, command):
    base, output = talkative(tmp_path / "base"), tmp_path / "run"
    parts = {"close": {"type": "python", "name": "closeness"}, "has": HAS_GOLD}
    grader = {"type": "multi", "graders": parts, "calculate_output": "close - 1", "pass_threshold": -0.75}
    spec = settings | {"base_model": base, "max_steps": 3} | spec_of(tmp_path, grader=grader)
    report = loraworks.train(spec, output, grader=closeness)

    found = {each["measure"]: each for each in report["evaluations"]}
    assert list(found) == ["reward", "pass_rate", "reward/close", "reward/has"]
    rows = tiny.read_jsonl(output / "evaluations" / "grader.jsonl")
    for model in ("base", "result"):
        answers = [greedy(base, output / "adapter", user(r["question"]), 6, model == "result") for r in ROWS]
        rewards = np.array([fuzz.ratio(answer.strip(), "tea dog") / 100 - 1 for answer in answers])
        half = stats.norm.ppf(0.975) * stats.sem(rewards)
        expected = {"value": rewards.mean(), "low": rewards.mean() - half, "high": rewards.mean() + half}
        assert found["reward"][model] == pytest.approx(expected, abs=1e-4) and half > 0
        assert found["reward/close"][model]["value"] == pytest.approx(rewards.mean() + 1)
        assert found["pass_rate"][model]["value"] == pytest.approx((rewards >= -0.75).mean())
        assert sorted(row[f"{model}_reward"] for row in rows) == pytest.approx(sorted(rewards))
    assert found["reward"]["base"] != found["reward"]["result"]
    assert [row["result_reward"] for row in rows] == pytest.approx(sorted(rewards))
    assert rows[0]["expected"] == "tea dog"
    assert "reward" in command("mistakes", output).out


@pytest.mark.parametrize(
    ("rows", "grader", "words"),
    [
        (
            ROWS,
            HAS_GOLD | {"reference": "{{item.gould}}"},
            'line 1: .* no column "gould". Did you mean "gold"',
        ),
        (
            [*ROWS, ROWS[0] | {"n": "six"}],
            {"type": "number", "reference": "{{item.n}}"},
            "line 7: .* no number",
        ),
        (ROWS, None, "evaluations.0.grader is missing"),
    ],
)
def test_what_the_grader_cannot_use_is_refused_before_training(settings, tmp_path, rows, grader, words):
    with pytest.raises(loraworks.LoraworksError, match=words):
        check_evaluations(loraworks.Spec.parse(settings | spec_of(tmp_path, rows, grader=grader)), {})


def test_a_function_that_the_spec_would_not_call_is_refused(settings, tmp_path):
    with pytest.raises(loraworks.SpecError, match="would not be called"):
        loraworks.train(settings | {"grader": HAS_GOLD}, tmp_path, grader=closeness)
    with pytest.raises(loraworks.SpecError, match="torchrun"):
        loraworks.train(settings | {"num_devices": 2}, tmp_path, grader=closeness)
    with pytest.raises(loraworks.SpecError, match=r"function of \(sample, item\)"):
        loraworks.train(settings, tmp_path, grader=lambda completions: 0)
