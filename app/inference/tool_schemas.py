"""OpenAI's schemas for tools, tool calls and `response_format`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from app.openai_base import Body
from loraworks.spec.fields import FieldError, expect
from loraworks.spec.json_schemas import BoundedSchema

MAX_TOOLS = 128

Text = Annotated[str, Field(max_length=2**22)]  # being bounded, it is checked to be whole Unicode
_Name = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$"), expect("up to 128 letters, digits, _, . and -")
]


class _InGivenOrder(Body):
    """Is dumped as it was sent. Templates write a tool as JSON, so the order of its keys is in the prompt."""

    _keys: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _remember_order(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        validated = handler(data)
        if isinstance(data, dict):
            validated._keys = tuple(key for key in data if key in validated.model_fields_set)
        return validated

    @model_serializer(mode="wrap")
    def _dump_in_order(self, handler: SerializerFunctionWrapHandler) -> Any:
        dumped = handler(self)
        return {key: dumped[key] for key in self._keys if key in dumped}


class Function(_InGivenOrder):
    name: _Name
    description: Text | None = None
    parameters: BoundedSchema | None = None
    """The JSON schema of the arguments. Without it, the function takes none."""
    strict: bool = False
    """Enforce `parameters` in every call."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.parameters or {}).get("type", "object") != "object":
            raise FieldError(
                "parameters", 'should have the type "object", with a property for each argument.'
            )
        return self


class Tool(_InGivenOrder):
    advice: ClassVar = dict.fromkeys(
        Function.model_fields,
        'Write a tool as {"type": "function", "function": {"name": ..., "parameters": ...}}.',
    )

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: _Name


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedToolChoice,
    expect('"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
]


class CalledFunction(Body):
    model_config = ConfigDict(extra="ignore")  # clients add fields of their own to the calls that they return

    name: Text
    arguments: Text
    """A JSON object, as text."""


class ToolCall(Body):
    model_config = ConfigDict(extra="ignore")

    id: Text
    type: Literal["function"] = "function"
    function: CalledFunction


_FORMAT_ADVICE = (
    'Write response_format as {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}.'
)


class NamedSchema(Body):
    advice: ClassVar = dict.fromkeys(
        ("type", "properties", "required", "additionalProperties", "title", "$defs", "$schema"),
        _FORMAT_ADVICE,
    )

    name: Text | None = None
    description: Text | None = None
    schema_: BoundedSchema = Field({"type": "object"}, alias="schema")
    strict: bool = False
    """The schema is enforced whatever this says."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "schema" in self.schema_ and self.schema_.keys() <= {"name", "description", "schema", "strict"}:
            raise FieldError("schema", f"is wrapped twice, so it would allow any answer. {_FORMAT_ADVICE}")
        return self


class ResponseFormat(Body):
    advice: ClassVar = dict.fromkeys(("name", "description", "schema", "strict"), _FORMAT_ADVICE)

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("json_schema", 'goes with the type "json_schema". Give both, or neither.')
        return self

    def enforced_schema(self) -> dict[str, Any] | None:
        return None if self.type == "text" else (self.json_schema or NamedSchema()).schema_
