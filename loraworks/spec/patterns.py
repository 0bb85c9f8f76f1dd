"""A setting that holds a regular expression."""

import re
from typing import Annotated

from pydantic import AfterValidator

from loraworks.spec.fields import Name


def _check_syntax(pattern: str) -> str:
    # Only the syntax is checked here. Compiling can take seconds, and a spec is validated very often.
    try:
        re._parser.parse(pattern)  # type: ignore[attr-defined]
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


Pattern = Annotated[Name, AfterValidator(_check_syntax)]
