"""OpenAI's schemas for models and chat."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from app.admission import MAX_BYTES_WITH_PICTURES
from app.inference.tool_schemas import MAX_TOOLS, ResponseFormat, Text, Tool, ToolCall, ToolChoice
from app.openai_base import Body
from loraworks.chat.requests import FinishReason, OutputRules, TokenLogprobs
from loraworks.data import limits
from loraworks.data.readers.rows import RowError
from loraworks.data.records.messages import read_messages
from loraworks.errors import InputError
from loraworks.spec.fields import Count, FieldError, expect, refuse_repeats
from loraworks.spec.template_kwargs import TemplateKwargs
from loraworks.system.strict_json import strict_json

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_MAX_CHOICES = 16
_DATA_URL = re.compile("data:[^,]{0,100};base64,.", re.IGNORECASE)


class TextPart(Body):
    type: Literal["text"]
    text: Text


class ImageUrl(Body):
    url: Annotated[str, Field(max_length=MAX_BYTES_WITH_PICTURES)]
    """A JPEG, PNG or WebP file as a data URL. A web address is refused, and is never fetched."""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """It is ignored. A picture is scaled as it was in training."""


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(Body):
    neutral: ClassVar = {"annotations": [], "tool_calls": []}
    ignored: ClassVar = ("parsed", "provider_specific_fields")  # that clients add to an answer

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Text | list[TextPart | ImagePart] | None,
        expect('text, or a list of parts of type text and image_url, the latter with {"url": DATA_URL}'),
    ] = None
    name: Text | None = None
    reasoning_content: Text | None = None
    """An earlier answer's reasoning. The chat template decides whether the model sees it."""
    tool_calls: Annotated[list[ToolCall], Field(max_length=limits.MESSAGES)] | None = None
    tool_call_id: Text | None = None
    """The call that a message with the role `tool` replies to."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise FieldError("content", "is required.")
        for name, role in {"tool_calls": "assistant", "tool_call_id": "tool"}.items():
            if getattr(self, name) is not None and self.role != role:
                raise FieldError(name, f'is only for a message with the role "{role}". Leave it out.')
        for index, url in self.picture_urls().items():
            if self.role != "user":
                raise FieldError(
                    f"content.{index}", "is a picture, which only a user's turn can have. Move it to one."
                )
            if not _DATA_URL.match(url):
                raise FieldError(
                    f"content.{index}.image_url.url",
                    'should be a data URL, which starts as "data:image/png;base64," does. A web address is '
                    "never fetched, so download the picture and encode it.",
                )
        return self

    def picture_urls(self) -> dict[int, str]:
        """Return each picture's URL, by its index among the parts."""
        parts = enumerate(self.content if isinstance(self.content, list) else ())
        return {index: part.image_url.url for index, part in parts if isinstance(part, ImagePart)}


class StreamOptions(Body):
    neutral: ClassVar = {"include_obfuscation": False}

    include_usage: bool = False


class ChatRequest(Body):
    neutral: ClassVar = {"store": False, "logit_bias": {}, "modalities": ["text"], "tools": []}
    ignored: ClassVar = (
        *("user", "safety_identifier", "metadata", "service_tier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )
    advice: ClassVar = {
        "functions": 'Give each in tools, as {"type": "function", "function": ...}.',
        "function_call": "Use tool_choice.",
    }

    model: Annotated[str, Field(min_length=1, max_length=2048)]
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    max_completion_tokens: Count | None = None
    """Without it, 1,024. An answer also ends where the model's context does."""
    max_tokens: Count | None = None
    """The older name of `max_completion_tokens`."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    """0 is greedy."""
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=4)] = []
    chat_template_kwargs: TemplateKwargs = {}
    """Variables for the chat template, such as `enable_thinking`. They override those of training."""
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    """If false, an answer ends with its first tool call."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: Annotated[Count, Field(le=_MAX_CHOICES)] = 1
    """How many answers to generate."""
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    """With `logprobs`, how many of the likeliest tokens to give at each position."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.messages[-1].role == "assistant":
            raise FieldError(
                "messages", "ends with the assistant's turn. End it with what is to be answered."
            )
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise FieldError("max_tokens", "and max_completion_tokens differ. Keep one.")
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true.")
        refuse_repeats("tools", names := [tool.function.name for tool in self.tools])
        if self.tool_choice == "required" and not names:
            raise FieldError("tool_choice", 'is "required", but the request has no tools. Add them.')
        if not isinstance(self.tool_choice, str) and (name := self.tool_choice.function.name) not in names:
            raise FieldError("tool_choice", f'names "{name}", which is not in tools. Add it.')
        return self

    def picture_bytes(self) -> int:
        return sum(len(url) for message in self.messages for url in message.picture_urls().values())

    def rules(self) -> OutputRules:
        choice = self.tool_choice
        return OutputRules(
            tools=[tool.model_dump() for tool in self.tools] or None,
            tool_choice=choice if isinstance(choice, str) else "required",
            function=None if isinstance(choice, str) else choice.function.name,
            several_calls=self.parallel_tool_calls and isinstance(choice, str),
            response_schema=self.response_format.enforced_schema(),
        )

    def generation_options(self) -> dict[str, Any]:
        """Return the fields of a `GenerationRequest`, except for its `source`."""
        given = [message.model_dump(exclude_none=True) for message in self.messages]
        try:
            messages = read_messages(given, "messages", {})
        except RowError as error:
            raise InputError(f"messages cannot be used: {error}", "messages") from None
        try:  # the arguments came as text, so the request's parser has not checked them
            strict_json([message.get("tool_calls") for message in messages])
        except ValueError:
            raise InputError(
                "messages cannot be used: a tool call's arguments should have only finite numbers and valid "
                "Unicode. Correct them.",
                "messages",
            ) from None
        sampling = {"temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"}
        return self.model_dump(include={*sampling, "stop", "chat_template_kwargs", "n"}) | {
            "messages": messages,
            "rules": self.rules(),
            "top_logprobs": self.top_logprobs if self.logprobs else None,
            "max_tokens": self.max_tokens or self.max_completion_tokens,
        }


class Answer(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    """It is null if the answer has only tool calls."""
    reasoning_content: str | None = Field(None, exclude_if=lambda text: text is None)
    """What a thinking model generated ahead of its answer. It is left out if there is none."""
    tool_calls: list[ToolCall] | None = Field(None, exclude_if=lambda calls: calls is None)


class Logprobs(BaseModel):
    content: list[TokenLogprobs]


class Choice(BaseModel):
    index: int
    message: Answer
    logprobs: Logprobs | None
    finish_reason: FinishReason


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage


class ChatModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "loraworks"
