"""Python graders: the files that an operator installs, and the function that a library caller passes."""

import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from loraworks.errors import SpecError, did_you_mean
from loraworks.grading.checks import quoted
from loraworks.grading.samples import Grade
from loraworks.spec.fields import LABEL_PATTERN
from loraworks.spec.graders import MAX_PARTS, PythonGrader

# It takes `sample` and `item`. It returns a number, or a mapping of "reward" and other named numbers.
GradeFunction = Callable[[dict[str, Any], dict[str, Any]], Any]

_FOLDER = "LORAWORKS_GRADERS"
_provided = ContextVar[tuple[str, GradeFunction] | None]("provided", default=None)


def grader_for(function: GradeFunction) -> PythonGrader:
    """Return the settings that stand for a caller's function in a spec."""
    _check_signature(function)
    name = re.sub(r"[^A-Za-z0-9_]", "", getattr(function, "__name__", "")).strip("_")[:100]
    return PythonGrader(type="python", name=name or "function")


@contextmanager
def provided(function: GradeFunction) -> Iterator[PythonGrader]:
    """Within this block, a Python grader with the name that is yielded calls `function`."""
    grader = grader_for(function)
    token = _provided.set((grader.name, function))
    try:
        yield grader
    finally:
        _provided.reset(token)


def provided_function(grader: PythonGrader) -> GradeFunction | None:
    given = _provided.get()
    return given[1] if given and given[0] == grader.name else None


def installed_file(grader: PythonGrader, param: str) -> Path:
    folder = os.environ.get(_FOLDER)
    files = {file.stem: file.absolute() for file in Path(folder).glob("*.py")} if folder else {}
    if grader.name not in files:
        raise SpecError(
            f'{param} names the Python grader "{grader.name}", which is not installed.'
            f"{did_you_mean(grader.name, files)} The operator can save it as {grader.name}.py in the folder "
            f"that {_FOLDER} names.",
            param,
        )
    return files[grader.name]


def load_function(file: Path) -> GradeFunction:
    """Import an installed grader. It may import the other files in its folder."""
    sys.path.append(str(file.parent))
    found = importlib.util.spec_from_file_location(f"loraworks_grader_{file.stem}", file)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    if not hasattr(module, "grade"):
        raise SpecError(f"{file.name} has no function grade(sample, item).")
    _check_signature(module.grade)
    return module.grade


def _check_signature(function: GradeFunction) -> None:
    try:
        inspect.signature(function).bind({}, {})
    except TypeError:
        raise SpecError("A Python grader should be a function of (sample, item).", "grader") from None


def call_function(function: GradeFunction, sample: dict[str, Any], item: dict[str, Any]) -> Grade:
    result = function(sample, item)
    scores = dict(result) if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in scores:
        return Grade.failed('returned a mapping that has no "reward"')
    if len(scores) > MAX_PARTS + 1 or not all(re.fullmatch(LABEL_PATTERN, str(name)) for name in scores):
        return Grade.failed(f"should return up to {MAX_PARTS} parts, with names of letters, digits, _ and -")
    for value in scores.values():
        if isinstance(value, str) or not hasattr(value, "__float__"):
            return Grade.failed(f"returned {quoted(repr(value))}, which is not a number")
    numbers = {str(name): float(value) for name, value in scores.items()}
    return Grade(numbers.pop("reward"), numbers)
