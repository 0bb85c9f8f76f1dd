"""Grading batches of answers with a spec's grader, and failing the job if the grader keeps failing."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from loraworks.data.readers.rows import RowError
from loraworks.errors import GraderError
from loraworks.grading import functions, judges
from loraworks.grading.parts import GraderContext, Parts
from loraworks.grading.rows import check_rows
from loraworks.grading.samples import Grade, Item, Poll, Sample
from loraworks.grading.scorers import arguments_for, guarded, unreadable_row
from loraworks.grading.templates import NotInSample
from loraworks.spec import graders
from loraworks.spec.formula import Formula, parse_formula

log = logging.getLogger(__name__)

# The job fails at this many failures, or this many timeouts, among the latest answers.
_LATEST, _MAX_FAILURES, _MAX_TIMEOUTS = 128, 64, 16
_LOGGED_FAILURES = 5


class GraderRunner:
    """Runs one grader. Making it loads the grader, so that one that cannot work is refused before training.

    A grading model's weights are loaded later. Its processes end when it is closed or garbage collected.
    """

    def __init__(
        self,
        grader: graders.Grader | functions.GradeFunction,
        param: str = "grader",
        context: GraderContext | None = None,
    ) -> None:
        """`param` is the setting that holds the grader, for errors."""
        self.graded = self.failures = 0
        self._param, context = param, context or GraderContext()
        self._latest: deque[Grade] = deque(maxlen=_LATEST)
        self._last_error: str | None = None
        with ExitStack() as stack:
            self.grader = stack.enter_context(functions.provided(grader)) if callable(grader) else grader
            self._parts = Parts(self.grader, param, context)
        self._formula: Formula | None = None
        if isinstance(self.grader, graders.MultiGrader):
            self._formula = parse_formula(self.grader.calculate_output, self.grader.graders)
        # One slow moment of a grading model times a whole batch out, which must not end the job.
        has_judge = any(isinstance(each, graders.ScoreModelGrader) for each in self.grader.parts().values())
        self._max_timeouts = _MAX_FAILURES if has_judge else _MAX_TIMEOUTS
        self._parts.load_scorers(context.poll)

    def load_judges(self, poll: Poll) -> None:
        """Load the grading models now, to find their faults early. Otherwise the first answer loads them."""
        self._parts.load_judges(poll)

    def try_judges(self, poll: Poll) -> None:
        """Before training, put one question to each judge on the operator's server, and load the others."""
        self._parts.try_server(poll)
        self.load_judges(poll)

    def check_rows(self, rows: Iterable[tuple[str, Item]]) -> None:
        """Given each row's place and columns, refuse the first that lacks what the grader reads."""
        check_rows(self.grader, rows, self._param)

    def grade(self, answers: Sequence[tuple[Item, Sample]], poll: Poll = lambda: None) -> list[Grade]:
        """Return each answer's grade, or raise `GraderError` if too many of the latest have failed.

        `poll` is called while a slow grader works, and may raise to stop it.
        """
        columns = [self._grades_by(key, answers, poll) for key in self._parts.by_key]
        return [self._counted(self._combined(parts)) for parts in zip(*columns, strict=True)]

    def _grades_by(self, key: str, answers: Sequence[tuple[Item, Sample]], poll: Poll) -> Iterator[Grade]:
        """Yield one part's grades as they are needed, so that a grader that hangs is given up early."""
        grader = self.grader.parts()[key]
        size = judges.QUESTIONS_AT_ONCE if isinstance(grader, graders.ScoreModelGrader) else 1
        for first in range(0, len(answers), size):
            prepared = [_prepared(grader, *answer) for answer in answers[first : first + size]]
            grades = iter(
                self._parts.by_key[key]([each for each in prepared if isinstance(each, list)], poll)
            )
            for each in prepared:
                yield next(grades) if isinstance(each, list) else each

    def _combined(self, grades: Sequence[Grade]) -> Grade:
        """Return an answer's grade, given that of each part. Its error becomes a whole sentence."""
        by_key, name = dict(zip(self._parts.by_key, grades, strict=True)), self.grader.title
        whole = grades[0]
        if formula := self._formula:
            parts = {key: grade.reward for key, grade in by_key.items()}
            if failed := next((key for key, grade in by_key.items() if grade.error), None):
                whole, name = by_key[failed], failed
            elif (whole := guarded(lambda: Grade(formula(parts)))).error:
                whole = Grade.failed(f"has a formula that {whole.error}, on the scores {parts}")
            whole = replace(
                whole,
                parts=parts | {f"{k}.{n}": value for k, g in by_key.items() for n, value in g.parts.items()},
                reason="\n".join(f"{key}: {g.reason}" for key, g in by_key.items() if g.reason) or None,
                timed_out=any(grade.timed_out for grade in grades),
                judge_tokens=sum(grade.judge_tokens for grade in grades),
            )
        return replace(whole, error=f'The grader "{name}" {whole.error}.') if whole.error else whole

    def _counted(self, grade: Grade) -> Grade:
        self.graded += 1
        self._latest.append(grade)
        if not grade.error:
            return grade
        self.failures, self._last_error = self.failures + 1, grade.error
        if self.failures <= _LOGGED_FAILURES:
            log.warning("%s That answer's reward is 0.", grade.error)
        failures = sum(bool(each.error) for each in self._latest)
        if failures >= _MAX_FAILURES or sum(each.timed_out for each in self._latest) >= self._max_timeouts:
            self.close()
            advice = (
                "Make it faster or raise any timeout_seconds" if grade.timed_out else "Correct the grader"
            )
            raise GraderError(
                f"{grade.error} Grading has failed on {failures} of the last {len(self._latest)} answers. "
                f"{advice}, and try it on one answer with `loraworks grade`.",
                self._param,
            )
        return grade

    def notes(self) -> list[str]:
        """Return a sentence for the report, if the grader has failed on any answer."""
        count = f"{self.failures:,} of {self.graded:,} answers could not be graded, and got the reward 0"
        return [f"{count}. The last failure was this: {self._last_error}"] if self.failures else []

    def close(self) -> None:
        """End its processes. If it is used again, they start again."""
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _prepared(grader: graders.SingleGrader, item: Item, sample: Sample) -> list[Any] | Grade:
    """Return the grader's arguments for an answer, or its grade if they cannot be had."""
    try:
        return arguments_for(grader, item, sample)
    except NotInSample as missing:
        lowest = grader.range[0] if isinstance(grader, graders.ScoreModelGrader) else 0
        return Grade(float(lowest), reason=str(missing))
    except RowError as error:
        return unreadable_row(error)
