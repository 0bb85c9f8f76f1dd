"""Trying a grader on one answer, as a job would run it."""

import time
from dataclasses import asdict

from loraworks.data.readers.rows import RowError
from loraworks.errors import InputError, encodable
from loraworks.grading.checks import read_calls
from loraworks.grading.parts import GraderContext
from loraworks.grading.runner import GraderRunner
from loraworks.grading.samples import Sample
from loraworks.spec.grader_runs import GraderResult, GraderRun


def grade_one(run: GraderRun, context: GraderContext) -> GraderResult:
    """Raise what a job would refuse before training. A failure on the answer is part of the result."""
    try:
        sample = Sample(run.model_sample, read_calls(run.tool_calls, "tool_calls"), run.reasoning)
    except RowError as error:
        raise InputError(encodable(str(error)), "tool_calls") from None
    with GraderRunner(run.grader, context=context) as runner:
        runner.check_rows([("item", run.item)])
        runner.load_judges(context.poll)
        started = time.monotonic()
        (grade,) = runner.grade([(run.item, sample)], context.poll)
        seconds = time.monotonic() - started
    threshold = run.grader.pass_threshold
    passed = None if threshold is None else grade.passes(threshold)
    return GraderResult(**asdict(grade), passed=passed, seconds=seconds)
