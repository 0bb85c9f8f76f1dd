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
from loraworks.spec import Spec
from loraworks.spec.fields import LABEL_PATTERN
from loraworks.spec.graders import MAX_PARTS, PythonGrader

# It takes `sample` and `item`. It returns a number, or a mapping of "reward" and other named numbers.
GradeFunction = Callable[[dict[str, Any], dict[str, Any]], Any]

_FOLDER = "LORAWORKS_GRADERS"
_provided = ContextVar[tuple[str, GradeFunction] | None]("provided", default=None)


@contextmanager
def provided(function: GradeFunction) -> Iterator[PythonGrader]:
    """Yield a Python grader that has the function's name. Within the block, that name calls the function."""
    _check_signature(function)
    name = re.sub(r"[^A-Za-z0-9_]", "", getattr(function, "__name__", "")).strip("_")[:100]
    grader = PythonGrader(type="python", name=name or "function")
    token = _provided.set((grader.name, function))
    try:
        yield grader
    finally:
        _provided.reset(token)


def spec_with(spec: Spec | Mapping[str, Any], grader: PythonGrader) -> Spec:
    """Return the spec with a caller's function as its grader, unless it names the function already."""
    settings = spec.model_dump(exclude_unset=True) if isinstance(spec, Spec) else dict(spec)
    try:
        parsed = Spec.parse(settings)
    except SpecError:
        if settings.get("grader"):
            raise
    else:
        parts = (part for each in parsed.graders().values() for part in each.parts().values())
        if any(isinstance(part, PythonGrader) and part.name == grader.name for part in parts):
            return parsed
    if settings.get("grader"):
        raise SpecError(
            "The spec has a grader of its own, so the function would not be called. Keep one, or name the "
            f'function in a multi grader, as {{"type": "python", "name": "{grader.name}"}}.',
            "grader",
        )
    return Spec.parse(settings | {"grader": grader})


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
