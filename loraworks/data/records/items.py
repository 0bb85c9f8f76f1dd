"""Reading a row's columns as a grader's templates name them. OpenAI's graders call a row an item."""

import json
import math
from collections.abc import Mapping
from typing import Any

from loraworks.data.readers.rows import RowError
from loraworks.data.records.columns import MISSING, computed_column, find_column
from loraworks.data.records.values import as_text
from loraworks.errors import did_you_mean
from loraworks.spec.grader_templates import Variable


def column_text(variable: Variable, item: Mapping[str, Any]) -> str:
    """Return what a variable reads of a row, or raise a `RowError` that names what is missing."""
    value = value_at(variable.path, item)
    if not (value is MISSING or value is None or (isinstance(value, float) and math.isnan(value))):
        return value_text(value, variable)
    if value is not MISSING or find_column(variable.field, list(item)):
        raise RowError(f"the grader reads {variable}, but the row has no value there.")
    names = [name[:60] for name in list(item)[:30]]
    hint = did_you_mean(variable.field, names) or (f" Its columns are {', '.join(names)}." if names else "")
    raise RowError(f'the grader reads {variable}, but the row has no column "{variable.field}".{hint}')


def value_at(path: str, fields: Mapping[str, Any]) -> Any:
    if column := find_column(path, names := list(fields)):
        return fields[column]
    return computed.value(fields) if (computed := computed_column(path, names)) else MISSING


def value_text(value: Any, variable: Variable) -> str:
    if value is None or isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, str(variable))
