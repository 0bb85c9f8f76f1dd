"""The syntax of a grader's templates, such as `{{item.answer}}` and `{{sample.output_text}}`."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from loraworks.spec.fields import RefersTo

# Other text in double braces stays as it is, so that a template can hold JSON or LaTeX.
VARIABLE = re.compile(r"\{\{\s*+([A-Za-z_]\w*+)\.([^{}]*+)\}\}")
OUTPUT_TEXT = "{{sample.output_text}}"

_SAMPLE_FIELDS = ("output_text", "output_json", "output_tools", "output_reasoning", "choices")
_WITHOUT_PATH = re.compile(r"\{\{\s*+[A-Za-z_]\w++\s*+\}\}|(?<!\{)\{(?:item|sample)\.[\w.]++\}")
_WITHOUT_BRACES = re.compile(rf"(?:item\.\w|sample\.(?:{'|'.join(_SAMPLE_FIELDS)}))[\w.\[\]]*+")
_MAX_VARIABLES = 100


class Variable(NamedTuple):
    namespace: str  # `item` for the dataset's row, or `sample` for the model's answer
    path: str  # such as `answers[0].text`

    @classmethod
    def of(cls, match: re.Match[str]) -> "Variable":
        return cls(match[1], match[2].strip())

    @property
    def field(self) -> str:
        """The first step of the path."""
        return re.split(r"[.\[]", self.path)[0]

    def __str__(self) -> str:
        return f"{{{{{self.namespace}.{self.path}}}}}"


def variables_in(template: str) -> list[Variable]:
    return [Variable.of(match) for match in VARIABLE.finditer(template)]


def _check(template: str) -> str:
    how = f"should write a column as {{{{item.NAME}}}} and the model's answer as {OUTPUT_TEXT}"
    if _WITHOUT_PATH.search(template) or _WITHOUT_BRACES.fullmatch(template.strip()):
        raise ValueError(how)
    if len(variables := variables_in(template)) > _MAX_VARIABLES:
        raise ValueError(f"should have at most {_MAX_VARIABLES} variables")
    for variable in variables:
        if variable.namespace not in ("item", "sample") or not variable.field:
            raise ValueError(how)
        if variable.namespace == "sample" and variable.field not in _SAMPLE_FIELDS:
            raise ValueError(f"should name one of the sample's fields ({', '.join(_SAMPLE_FIELDS)})")
    return template


Template = Annotated[str, Field(max_length=50_000), AfterValidator(_check), RefersTo("template")]
