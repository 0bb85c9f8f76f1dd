"""The types of the spec's fields, and the messages for invalid values."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from loraworks.errors import SpecError, did_you_mean, encodable
from loraworks.spec.tags import Tag
from loraworks.system.sizes import parse_size

MAX_LISTED_ERRORS = 100


def not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _as_text(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and "\0" in value:
        raise ValueError("should not contain a NUL character")
    return value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise ValueError("should be an encoding such as cp1251 or shift_jis") from None
    return name


def expect(wanted: str) -> WrapValidator:
    """Return a validator that gives one message for a union, instead of one for each of its members."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {wanted}") from None

    return WrapValidator(check)


@dataclass(frozen=True)
class RefersTo:
    """Says in the JSON schema what a value names or holds, so that a form can give it a fitting control."""

    what: Literal["column", "upload", "project", "module", "template", "json_schema"]

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(schema) | {"x-refers-to": self.what}


# The bounds come before the validator in each alias, so that they reach the JSON schema.
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(not_bool)]
Whole = Annotated[int, Field(ge=0, le=2**32 - 1), BeforeValidator(not_bool)]
Number = Annotated[float, BeforeValidator(not_bool)]
Positive = Annotated[float, Field(gt=0, le=10**6), BeforeValidator(not_bool)]
NonNegative = Annotated[float, Field(ge=0, le=10**6), BeforeValidator(not_bool)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(not_bool)]
Ratio = Annotated[float, Field(ge=0, le=1), BeforeValidator(not_bool)]
Size = Annotated[
    int,
    Field(ge=1, le=2**60),
    BeforeValidator(not_bool),
    BeforeValidator(lambda value: parse_size(value) if isinstance(value, str) else value, int | str),
]
Name = Annotated[str, Field(min_length=1, max_length=1024), BeforeValidator(_as_text)]
UploadId = Annotated[Name, RefersTo("upload")]
ProjectId = Annotated[Name, RefersTo("project")]
ModuleName = Annotated[Name, RefersTo("module")]
ColumnName = Annotated[Name, RefersTo("column")]
Encoding = Annotated[Name, AfterValidator(_known_encoding)]
LABEL_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$"
Label = Annotated[str, Field(pattern=LABEL_PATTERN), expect("a name of letters, digits, _ and -")]
Revision = Annotated[
    str,
    Field(pattern=r"^[\w+-]+([./][\w+-]+)*$", max_length=255),
    expect("the name of a branch or a tag, or a commit's hash"),
]
Rank = Annotated[int, Field(ge=1, le=4096), BeforeValidator(not_bool)]
Text = Annotated[str, Field(min_length=1, max_length=200_000)]
AutoCount = Annotated[Literal["auto"] | Count, expect('"auto" or a whole number from 1 to 1,000,000,000')]
AutoPositive = Annotated[
    Literal["auto"] | Positive, expect('"auto" or a finite number above 0, up to 1,000,000')
]
AutoRatio = Annotated[Literal["auto"] | Ratio, expect('"auto" or a number from 0 to 1')]
AutoWeight = Annotated[Literal["auto"] | NonNegative, expect('"auto" or a number from 0')]
Column = Annotated[
    Count | ColumnName, Field(union_mode="smart"), expect("a column's name, or its position from 1")
]
Role = Literal["system", "user", "assistant", "tool"]


class SettingsGroup(BaseModel):
    """The base class of the spec and of its nested groups. It is frozen, and refuses unknown settings."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate the settings, or raise a `SpecError` that names every fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise spec_error(error.errors()) from None

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Report every unknown setting with a hint, together with the errors in the known ones."""
        if not isinstance(data, Mapping) or data.keys() <= (known := cls.setting_names()):
            return handler(data)
        unknown = [str(key)[:100] for key in data if key not in known][:MAX_LISTED_ERRORS]
        errors = [FieldError(name, f"is not a setting.{cls.hint_for(name)}") for name in unknown]
        faults: list[Any] = [
            {"type": "value_error", "loc": (), "input": data, "ctx": {"error": error}} for error in errors
        ]
        try:
            handler({key: value for key, value in data.items() if key in known})
        except ValidationError as error:
            faults += error.errors()
        raise ValidationError.from_exception_data(cls.__name__, faults)

    @classmethod
    @cache
    def setting_names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def hint_for(cls, unknown: str) -> str:
        """Return a sentence, with a leading space, that helps with an unknown setting."""
        return did_you_mean(unknown, cls.setting_names()) or " See docs/settings.md."

    def differs(self, name: str) -> bool:
        """Say whether a setting has another value than its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    @classmethod
    def fields_with(cls, tag: Tag) -> list[str]:
        """Return the names of the settings that have the tag, or any one of several joined by `|`."""
        fields = cls.model_fields.items()
        return [name for name, f in fields if any(isinstance(m, Tag) and m & tag for m in f.metadata)]

    def changed(self, tag: Tag) -> list[str]:
        """Return the settings that have the tag and are not at their defaults."""
        return [name for name in self.fields_with(tag) if self.differs(name)]


class FieldError(ValueError):
    """An error that is found by checking a whole group, but is reported against one of its fields."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


def refuse_repeats(field: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise FieldError(field, f'has "{name}" twice. Each needs a name of its own.')


def device_size(size: object) -> int:
    try:
        return TypeAdapter(Size).validate_python(size)
    except ValidationError as error:
        raise spec_error([fault | {"loc": ("device_memory",)} for fault in error.errors()]) from None


def spec_error(faults: list[Any]) -> SpecError:
    """Turn pydantic's errors into one `SpecError`, with a line for each that starts with the setting."""
    described = [describe_error(fault) for fault in faults[:MAX_LISTED_ERRORS]]
    lines = [f"{param or 'The spec'} {problem}" for param, problem in described]
    return SpecError(encodable("\n".join(lines)), described[0][0] or None)


def describe_error(fault: Any) -> tuple[str, str]:
    """Return the dotted name of the setting in one of pydantic's errors, and the rest of its sentence."""
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        return ".".join(map(str, [*fault["loc"], cause.field])), str(cause)
    param = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return param, "is required."
    if fault["type"] in ("too_long", "too_short") and isinstance(fault.get("input"), list | tuple | dict):
        bound, key = ("most", "max_length") if fault["type"] == "too_long" else ("least", "min_length")
        limit, count = fault["ctx"][key], len(fault["input"])
        return param, f"should have at {bound} {limit:,} item(s), but it has {count:,}."
    wanted = str(cause) if isinstance(cause, ValueError) else fault["msg"].removeprefix("String ")
    if fault["type"] in ("model_type", "model_attributes_type"):
        wanted = "should be a mapping of settings"
    return param, f"{wanted.removeprefix('Input ')}, but it is {_shown(fault.get('input'))}."


def _shown(value: object) -> str:
    if isinstance(value, list | dict) and not value:
        return "empty"
    if isinstance(value, list):
        return f"a list of {len(value):,} item(s)"
    if isinstance(value, dict):
        return f"a mapping with the key(s) {', '.join(map(str, value))[:80]}"
    return repr(value)[:80] if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
