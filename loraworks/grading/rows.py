"""Checking that a row has what a grader reads, so that a mistake shows before training."""

from collections.abc import Iterable

from loraworks.data.readers.rows import RowError
from loraworks.data.records.items import column_text
from loraworks.errors import DataError, encodable
from loraworks.grading.checks import expected_calls, expected_number
from loraworks.grading.samples import Item, Sample
from loraworks.grading.templates import render
from loraworks.spec import graders
from loraworks.spec.grader_templates import variables_in

_NO_SAMPLE = Sample("")


def check_rows(grader: graders.Grader, rows: Iterable[tuple[str, Item]], param: str) -> None:
    """Given each row's place and columns, refuse the first that the grader cannot use."""
    for place, item in rows:
        try:
            _check_row(grader, item)
        except RowError as error:
            raise DataError(encodable(f"{place}: {error}"), param) from None


def _check_row(grader: graders.Grader, item: Item) -> None:
    """Raise a `RowError` if the row lacks a column that the grader reads, or has an unusable reference."""
    for variable in grader.columns():
        column_text(variable, item)
    for part in grader.parts().values():
        template = getattr(part, "reference", None)
        if template is None or any(variable.namespace == "sample" for variable in variables_in(template)):
            continue
        reference = render(template, item, _NO_SAMPLE)
        if isinstance(part, graders.NumberGrader):
            expected_number(reference)
        elif isinstance(part, graders.ToolCallGrader):
            expected_calls(reference)
        elif isinstance(part, graders.StringCheckGrader) and "like" in part.operation and not reference:
            raise RowError("the grader's reference is empty, and every answer would contain it.")
