"""`chat_template_kwargs`, as a spec, a row or a chat request gives them."""

from typing import Annotated

from pydantic import AfterValidator, JsonValue

from loraworks.system.strict_json import check_json_size

_MAX_BYTES = 2**20
_RESERVED = ("messages", "tools", "add_generation_prompt")


def check_template_kwargs(kwargs: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Raise `ValueError` unless these can be passed to a chat template as variables."""
    for name in kwargs:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f'should have names such as enable_thinking, and "{name[:40]}" is not one')
        if name in _RESERVED or name.endswith("_token"):
            raise ValueError(f"should not set {name[:40]}, which comes from the data or the tokenizer")
    check_json_size(kwargs, _MAX_BYTES)
    return kwargs


TemplateKwargs = Annotated[dict[str, JsonValue], AfterValidator(check_template_kwargs)]
