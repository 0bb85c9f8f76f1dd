"""The table of graders that score one answer at a time: what each is given, and the function that does it."""

import json
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.errors import LoraworksError, SpecError, encodable, first_line
from loraworks.grading import checks
from loraworks.grading.functions import call_function, load_function
from loraworks.grading.samples import Grade, Item, Sample
from loraworks.grading.templates import render
from loraworks.spec import graders

Scorer = Callable[..., Grade]  # of what `arguments_for` returns

_MAX_REWARD = 1e9  # so that sums of squares stay within fp32


def arguments_for(grader: graders.SingleGrader, item: Item, sample: Sample) -> list[Any]:
    if isinstance(grader, graders.PythonGrader):  # a copy, which the function may change
        text = json.dumps([sample.fields, dict(item)], ensure_ascii=False, default=str)
        return list(json.loads(encodable(text)))
    texts = [render(template, item, sample) for template in grader.templates()]
    return [sample.tool_calls, *texts] if isinstance(grader, graders.ToolCallGrader) else texts


def scorer_for(grader: graders.SingleGrader, file: Path | None = None) -> Scorer:
    """Prepare a grader's function. `file` is that of an installed Python grader."""
    match grader:
        case graders.StringCheckGrader():
            return partial(checks.check_string, grader)
        case graders.NumberGrader():
            return partial(checks.check_number, grader)
        case graders.ToolCallGrader():
            return partial(checks.check_calls, grader)
        case graders.PatternGrader():
            re.compile(grader.pattern)  # some faults show only now
            return partial(checks.check_pattern, grader)
        case graders.TextSimilarityGrader():
            from loraworks.grading.similarity import similarity_scorer

            return similarity_scorer(grader)
        case graders.JsonSchemaGrader():
            from loraworks.grading.json_schema import schema_scorer

            return schema_scorer(grader)
    assert file
    return partial(call_function, load_function(file))


@contextmanager
def loading_grader(name: str) -> Iterator[None]:
    """Name the grader in any error. A hub that is away stays the kind of error that is tried again."""
    try:
        yield
    except (Exception, SystemExit) as error:
        kind = type(error) if isinstance(error, LoraworksError) else SpecError
        cause = error.message if isinstance(error, LoraworksError) else f"it raised {described(error)}."
        raise kind(f'The grader "{name}" cannot be loaded: {cause}', "grader") from None


def guarded(scorer: Scorer, *arguments: Any) -> Grade:
    """Call a scorer, and turn an exception or a number that cannot be learnt from into a failed grade."""
    try:
        grade = scorer(*arguments)
    except RowError as error:
        return unreadable_row(error)
    except (Exception, SystemExit) as error:
        return Grade.failed(f"raised {described(error)}")
    for value in (grade.reward, *grade.parts.values()):
        if not abs(value) <= _MAX_REWARD:  # NaN fails every comparison
            return Grade.failed(f"returned {value:g}, where a number within ±{_MAX_REWARD:,.0f} is needed")
    return replace(grade, reason=grade.reason and encodable(grade.reason))


def unreadable_row(error: RowError) -> Grade:
    return Grade.failed(encodable(f"cannot use the row: {error}").rstrip("."))


def described(error: BaseException) -> str:
    """Return an exception's class and first line, with its place if that is outside this package."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file = Path(frame.filename)
    place = "" if "loraworks" in file.parts[-3:-1] else f" ({file.name} line {frame.lineno})"
    return encodable(f"{type(error).__name__}: {first_line(error)}{place}")
