"""Filling a grader's templates from a row and an answer."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from loraworks.data import limits
from loraworks.data.readers.rows import ROW_TOO_LARGE, RowError
from loraworks.data.records.columns import MISSING, computed_column, find_column
from loraworks.data.records.values import as_text
from loraworks.errors import did_you_mean, encodable
from loraworks.grading.samples import Item, Sample
from loraworks.spec.grader_templates import VARIABLE, Variable


class NotInSample(Exception):
    """The answer lacks what a template reads, such as a key of its JSON. That is the model's mistake."""


def render(template: str, item: Item, sample: Sample) -> str:
    """Return a template with its variables replaced. What they hold is never read as a template itself."""
    size = 0

    def replace(match: re.Match[str]) -> str:
        nonlocal size
        if (variable := Variable.of(match)).namespace == "item":
            text = column_text(variable, item)
        elif (value := _value_at(variable.path, sample.fields)) is MISSING:
            raise NotInSample(f"The answer has no {variable.path}.")
        else:
            text = _as_text(value, variable)
        if (size := size + len(text)) > limits.ROW_BYTES:
            raise RowError(f"the text that the grader's template makes {ROW_TOO_LARGE}")
        return text

    return encodable(VARIABLE.sub(replace, template))


def column_text(variable: Variable, item: Item) -> str:
    """Return what a variable reads of a row, or raise a `RowError` that names what is missing."""
    value = _value_at(variable.path, item)
    if not (value is MISSING or value is None or (isinstance(value, float) and math.isnan(value))):
        return _as_text(value, variable)
    if value is not MISSING or find_column(variable.field, list(item)):
        raise RowError(f"the grader reads {variable}, but the row has no value there.")
    names = [name[:60] for name in list(item)[:30]]
    hint = did_you_mean(variable.field, names) or (f" Its columns are {', '.join(names)}." if names else "")
    raise RowError(f'the grader reads {variable}, but the row has no column "{variable.field}".{hint}')


def _value_at(path: str, fields: Mapping[str, Any]) -> Any:
    if column := find_column(path, names := list(fields)):
        return fields[column]
    return computed.value(fields) if (computed := computed_column(path, names)) else MISSING


def _as_text(value: Any, variable: Variable) -> str:
    if value is None or isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, str(variable))
