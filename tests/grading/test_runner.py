"""Grading a batch: its parts, the check of the rows, and graders that raise, hang or return NaN."""

import math
import os
import threading

import psutil
import pytest
from pydantic import TypeAdapter

from loraworks import DataError, SpecError
from loraworks.errors import GraderError
from loraworks.grading.functions import provided
from loraworks.grading.runner import GraderRunner
from loraworks.grading.samples import Sample
from loraworks.spec.graders import Grader

parsed = TypeAdapter(Grader).validate_python

NUMBER = {"type": "number", "reference": "{{item.answer}}"}
UNRULY = """
import os, time
from weights import WEIGHT

def grade(sample, item):
    print("a grader may print")
    match sample["output_text"]:
        case "raise": raise KeyError("gone")
        case "hang": time.sleep(3600)
        case "crash": os._exit(3)
        case "nan": return float("nan")
    return {"reward": WEIGHT * item["n"], "pid": os.getpid()}
"""


def multi(formula, **graders):
    return parsed({"type": "multi", "graders": graders, "calculate_output": formula})


def grades(runner, *answers, **item):
    return runner.grade([(item, Sample(answer)) for answer in answers])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "unruly.py").write_text(UNRULY)
    (tmp_path / "weights.py").write_text("WEIGHT = 2")
    monkeypatch.setenv("LORAWORKS_GRADERS", str(tmp_path))
    return tmp_path


def test_a_multi_grader_gives_each_part_and_an_answer_without_its_json_is_only_wrong():
    unit = {"type": "string_check", "input": "{{sample.output_json.unit}}", "reference": "kg"}
    runner = GraderRunner(multi("0.75 * right + unit / 4", right=NUMBER, unit=unit))
    found = grades(runner, '{"unit": "kg", "n": 7}', '{"unit": "kg"}', "7", answer=7)
    assert [(grade.reward, *grade.parts.values()) for grade in found] == [
        (1, 1, 1),
        (0.25, 0, 1),
        (0.75, 1, 0),
    ]
    assert "unit: The answer has no output_json.unit." in found[2].reason
    assert (runner.graded, runner.failures, runner.notes()) == (3, 0, [])


def test_a_formula_that_cannot_be_computed_is_a_failure():
    right, wrong = grades(GraderRunner(multi("1 / a", a=NUMBER)), "7", "8", answer=7)
    assert (right.reward, right.error, wrong.reward) == (1, None, 0)
    assert wrong.error.startswith('The grader "multi" has a formula that raised ZeroDivisionError')


@pytest.mark.parametrize(
    ("grader", "row", "words"),
    [
        (
            NUMBER,
            {"answers": 1},
            'reads {{item.answer}}, but the row has no column "answer". Did you mean "answers"',
        ),
        (NUMBER, {"x": 1, "y": 2}, "Its columns are x, y."),
        (NUMBER, {"answer": None}, "has no value there"),
        (NUMBER | {"reference": "{{item.answer.n}}"}, {"answer": {}}, "has no value there"),
        (NUMBER, {"answer": "seven"}, 'reference is "seven", which has no number'),
        (NUMBER | {"type": "tool_call"}, {"answer": {"tool": "f"}}, "should be a tool call"),
        (NUMBER | {"type": "string_check", "operation": "like"}, {"answer": ""}, "is empty"),
    ],
)
def test_a_row_that_the_grader_cannot_use_is_refused_before_training(grader, row, words):
    with pytest.raises(DataError) as refused:
        GraderRunner(multi("a", a=grader)).check_rows([("a.jsonl line 3", row)])
    assert refused.value.message.startswith("a.jsonl line 3: ") and words in refused.value.message


def test_a_callers_function_gets_copies_and_its_bad_results_are_counted():
    results = [0.5, True, {"reward": 1, "style": 2}, math.nan, 1e300, None, "1", {"style": 1}]

    def by_index(sample, item):
        return results[int(sample["output_text"])] if item.pop("row").pop() else -1

    runner = GraderRunner(by_index)
    found = grades(runner, *"012345678", row=[True])
    assert [grade.reward for grade in found] == [0.5, 1, 1, 0, 0, 0, 0, 0, 0]
    assert found[2].parts == {"style": 2}
    assert found[3].error.startswith('The grader "by_index" returned nan')
    assert "IndexError: list index out of range (test_runner.py line" in found[8].error
    assert runner.notes()[0].startswith("6 of 9 answers could not be graded")


def test_a_grader_may_fail_now_and_then_but_fails_the_job_if_it_goes_on():
    def inverse(sample, item):
        return 1 / int(sample["output_text"])

    runner = GraderRunner(inverse, "evaluations.0.grader")
    grades(runner, *"011" * 200)
    with pytest.raises(
        GraderError, match=r'"inverse" raised ZeroDivisionError.* 64 of the last 128'
    ) as error:
        grades(runner, *"0" * 1000)
    assert runner.failures < 200 + 64 and error.value.param == "evaluations.0.grader"


def test_a_function_that_keeps_hanging_fails_the_job_early():
    released = threading.Event()
    with provided(lambda sample, item: released.wait()) as grader:
        runner = GraderRunner(grader.model_copy(update={"timeout_seconds": 0.01}))
    with pytest.raises(GraderError, match=r'"lambda" did not finish within 0.01 seconds'):
        grades(runner, *"a" * 1000)
    released.set()
    assert runner.graded == 16


def test_an_installed_grader_runs_in_a_process_that_ends_with_the_runner(installed):
    with GraderRunner(multi("u + 1", u={"type": "python", "name": "unruly"})) as runner:
        good, raised, nan = grades(runner, "good", "raise", "nan", n=3)
    assert (good.reward, good.parts["u"], raised.reward, nan.reward) == (7, 6, 0, 0)
    assert raised.error == """The grader "u" raised KeyError: 'gone' (unruly.py line 8)."""
    assert good.parts["u.pid"] != os.getpid() and not psutil.pid_exists(int(good.parts["u.pid"]))


def test_a_grader_that_is_not_installed_is_refused_by_name(installed):
    with pytest.raises(SpecError, match=r'"unruli", which is not installed. Did you mean "unruly"'):
        GraderRunner(parsed({"type": "python", "name": "unruli"}))


@pytest.mark.slow
def test_an_installed_grader_that_cannot_be_loaded_is_refused(installed):
    (installed / "broken.py").write_text("import not_a_module")
    for name, words in {"weights": "has no function grade", "broken": "ModuleNotFoundError"}.items():
        with pytest.raises(SpecError, match=f'"{name}" cannot be loaded: .*{words}'):
            GraderRunner(parsed({"type": "python", "name": name}))


@pytest.mark.slow
def test_grading_goes_on_after_a_hang_a_crash_or_a_stop(installed):
    def stop():
        raise InterruptedError

    with GraderRunner(parsed({"type": "python", "name": "unruly", "timeout_seconds": 3})) as runner:
        first, hung, crashed = grades(runner, "good", "hang", "crash", n=1)
        with pytest.raises(InterruptedError):
            runner.grade([({}, Sample("hang"))], stop)
        assert grades(runner, "good", n=2)[0].reward == 4
    assert "did not finish within 3 seconds" in hung.error and "exited with status 3" in crashed.error
    assert not psutil.pid_exists(int(first.parts["pid"]))


@pytest.mark.slow
def test_a_pattern_has_a_time_limit():
    with GraderRunner(parsed({"type": "pattern", "pattern": "^(a+)+$"})) as runner:
        endless, quick = grades(runner, "a" * 80 + "b", "aa")
    assert endless.error == 'The grader "pattern" used more than 2 seconds of CPU time.' and quick.reward == 1
