"""Filling a grader's templates from a row and an answer."""

import re

from loraworks.data import limits
from loraworks.data.readers.rows import ROW_TOO_LARGE, RowError
from loraworks.data.records.columns import MISSING
from loraworks.data.records.items import column_text, value_at, value_text
from loraworks.errors import encodable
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
        elif (value := value_at(variable.path, sample.fields)) is MISSING:
            raise NotInSample(f"The answer has no {variable.path}.")
        else:
            text = value_text(value, variable)
        if (size := size + len(text)) > limits.ROW_BYTES:
            raise RowError(f"the text that the grader's template makes {ROW_TOO_LARGE}")
        return text

    return encodable(VARIABLE.sub(replace, template))
