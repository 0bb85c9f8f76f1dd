"""`chat_template_kwargs`, as a spec, a row or a chat request gives them."""

from typing import Annotated

from pydantic import AfterValidator, JsonValue

from loraworks.system.strict_json import strict_json

_MAX_BYTES = 2**20
_RESERVED = ("messages", "tools", "add_generation_prompt")


def check_template_kwargs(kwargs: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Raise `ValueError` unless these can be passed to a chat template as variables."""
    for name in kwargs:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f'should have names such as enable_thinking, and "{name[:40]}" is not one')
        if name in _RESERVED or name.endswith("_token"):
            raise ValueError(f"should not set {name[:40]}, which comes from the data or the tokenizer")
    try:
        size = len(strict_json(kwargs))
    except ValueError:
        raise ValueError("should hold only values that JSON can express") from None
    if size > _MAX_BYTES:
        raise ValueError(f"should take at most {_MAX_BYTES:,} bytes as JSON")
    return kwargs


TemplateKwargs = Annotated[dict[str, JsonValue], AfterValidator(check_template_kwargs)]
