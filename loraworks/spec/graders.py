"""The graders, which give a model's answer a reward. OpenAI's graders keep OpenAI's shapes."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from loraworks.errors import did_you_mean
from loraworks.spec.fields import (
    Count,
    FieldError,
    Label,
    Name,
    NonNegative,
    Number,
    Positive,
    Ratio,
    SettingsGroup,
    Whole,
    expect,
)
from loraworks.spec.formula import parse_formula
from loraworks.spec.grader_templates import OUTPUT_TEXT, Template, Variable, variables_in
from loraworks.spec.json_schemas import BoundedSchema
from loraworks.spec.patterns import Pattern

MAX_PARTS = 16

_HINTS = {
    "multi": " One multi grader cannot hold another.",
    "label_model": " For label_model, use score_model, and ask it for 1 if the answer passes and 0 if not.",
}
_Timeout = Annotated[Positive, Field(le=600)]


class _Grader(SettingsGroup):
    model_config = ConfigDict(serialize_by_alias=True)

    type: str
    name: Name | None = None
    """The grader's name in errors and results. It defaults to its `type`."""
    pass_threshold: Number | None = None
    """In an evaluation, the lowest reward that counts as a pass. It never changes the reward."""

    @property
    def title(self) -> str:
        return self.name or self.type

    def templates(self) -> list[str]:
        return []

    def parts(self) -> Mapping[str, "SingleGrader"]:
        """Return the graders that score an answer, by name. Only a `multi` grader has several."""
        return {self.title: self}  # type: ignore[dict-item]

    def columns(self) -> list[Variable]:
        """Return what the templates read of a row. A Python grader is given the whole row besides."""
        templates = (template for part in self.parts().values() for template in part.templates())
        variables = (variable for template in templates for variable in variables_in(template))
        return list(dict.fromkeys(variable for variable in variables if variable.namespace == "item"))


class _OnText(_Grader):
    input: Template = OUTPUT_TEXT
    """The text to grade, as a template. The default is the model's answer."""

    def templates(self) -> list[str]:
        reference = getattr(self, "reference", None)
        return [self.input] if reference is None else [self.input, reference]


class StringCheckGrader(_OnText):
    """Gives 1 if the answer equals or contains a reference text, and 0 if it does not."""

    model_config = ConfigDict(title="String check")

    type: Literal["string_check"]
    """The kind of grader."""
    reference: Template
    """The text to compare with, as a template such as `{{item.answer}}`."""
    operation: Literal["eq", "ne", "like", "ilike"] = "eq"
    """`eq` and `ne` test whether the two texts are equal or differ. `like` tests whether the input contains
    the reference, and `ilike` does so in any letter case."""


class TextSimilarityGrader(_OnText):
    """Gives from 0 to 1 for how close the answer is to a reference text."""

    model_config = ConfigDict(title="Text similarity")

    type: Literal["text_similarity"]
    """The kind of grader."""
    reference: Template
    """The text to compare with, as a template such as `{{item.answer}}`."""
    evaluation_metric: Literal[
        "fuzzy_match",
        "bleu",
        "gleu",
        "meteor",
        "rouge_1",
        "rouge_2",
        "rouge_3",
        "rouge_4",
        "rouge_5",
        "rouge_l",
    ] = "fuzzy_match"
    """`fuzzy_match` compares characters, and the other metrics compare words."""

    @model_validator(mode="before")
    @classmethod
    def _no_embeddings(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("evaluation_metric") == "cosine":
            raise FieldError(
                "evaluation_metric",
                "cannot be cosine, which needs OpenAI's embedding model. Use rouge_l or fuzzy_match, or a "
                "score_model grader to compare meanings.",
            )
        return data


class PatternGrader(_OnText):
    """Gives 1 if a regular expression matches the answer, and 0 if it does not."""

    model_config = ConfigDict(title="Pattern")

    type: Literal["pattern"]
    """The kind of grader."""
    pattern: Pattern
    """A regular expression in Python's syntax. It may match anywhere, unless it has `^` and `$`."""
    reference: Template | None = None
    """If set, the last match must also equal this template. Where the pattern has a group, its first group
    is compared."""


class NumberGrader(_OnText):
    """Gives 1 if the last number in the answer equals a reference number, and 0 if it does not."""

    model_config = ConfigDict(title="Number")

    type: Literal["number"]
    """The kind of grader."""
    reference: Template
    """The right number, as a template such as `{{item.answer}}`. In a text, the last number is taken."""
    tolerance: NonNegative = 1e-6
    """The largest difference that still counts as equal."""
    relative_tolerance: Ratio = 0
    """The same as a share of the reference. The larger of the two tolerances applies."""


class JsonSchemaGrader(_OnText):
    """Gives 1 if the answer is JSON that follows a schema, and 0 if it is not."""

    model_config = ConfigDict(title="JSON schema")

    type: Literal["json_schema"]
    """The kind of grader."""
    schema_: BoundedSchema = Field(alias="schema")
    """The JSON schema. Each `$ref` must point inside it, because nothing is fetched."""


class ToolCallGrader(_Grader):
    """Gives 1 if the answer makes exactly the expected tool calls, in any order, and 0 if it does not."""

    model_config = ConfigDict(title="Tool call")

    type: Literal["tool_call"]
    """The kind of grader."""
    reference: Template
    """The expected calls, as a template such as `{{item.calls}}`. It gives JSON: a call with its `name` and
    `arguments`, a list of calls, or an assistant message with `tool_calls`."""
    compare: Literal["calls", "names"] = "calls"
    """`calls` compares the functions' names and their arguments, and `names` only the names."""

    def templates(self) -> list[str]:
        return [self.reference]


class JudgeMessage(SettingsGroup):
    """One message of the prompt that the grading model reads."""

    model_config = ConfigDict(title="Message")

    role: Literal["system", "developer", "user", "assistant"] = "user"
    """Who says it. `developer` is read as `system`."""
    content: Template
    """The message's text, as a template."""

    @model_validator(mode="wrap")
    @classmethod
    def _as_text(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Accept OpenAI's longer form, in which the content is one part or a list of parts."""
        if not isinstance(data, Mapping):
            return handler(data)
        data = {key: value for key, value in data.items() if key != "type" or value not in ("message", None)}
        if isinstance(content := data.get("content"), Mapping | list):
            parts = content if isinstance(content, list) else [content]
            texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
            if not all(isinstance(text, str) for text in texts):
                raise FieldError("content", "should be text. A grading model is given no images or audio.")
            data["content"] = "\n".join(texts)
        return handler(data)


class JudgeSampling(SettingsGroup):
    """How the grading model generates its reply."""

    model_config = ConfigDict(title="Sampling parameters")

    temperature: Annotated[NonNegative, Field(le=2)] | None = None
    """The sampling temperature. The default is 0, which is greedy."""
    top_p: Ratio | None = None
    """Sample only from the likeliest tokens that have this much probability together."""
    seed: Whole | None = None
    """The seed for sampling. The default is 0."""
    max_completions_tokens: Annotated[Count, Field(le=32_768)] | None = None
    """The most tokens in a reply. The default is 1,024, and more with `reasoning_effort`."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """How much reasoning the model may write before its score. The default is none."""


class ScoreModelGrader(_Grader):
    """Asks another language model, the judge, to score the answer."""

    model_config = ConfigDict(title="Score model")

    type: Literal["score_model"]
    """The kind of grader."""
    model: Name
    """The grading model: a model that this service lists, one that the operator provides, a hub id or a
    folder. It cannot be a URL."""
    input: Annotated[list[JudgeMessage], Field(min_length=1, max_length=64)]
    """The messages that the model reads. They say how to score, and include `{{sample.output_text}}`."""
    range: tuple[Number, Number] = (0, 1)
    """The lowest score and the highest. A score outside them is clipped."""
    sampling_params: JudgeSampling | None = None
    """How the grading model generates its reply."""
    timeout_seconds: _Timeout = 120
    """How long the model may take to reply."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "://" in self.model:
            raise FieldError(
                "model",
                "should be a model's name, not a URL. Only the operator can set a server, in "
                "LORAWORKS_JUDGE_URL.",
            )
        if not -1e6 <= self.range[0] < self.range[1] <= 1e6:
            raise FieldError("range", "should be a lower and then a higher number, within ±1,000,000.")
        if self.input[-1].role == "assistant":
            raise FieldError("input", "ends with the assistant's turn. End it with what is to be scored.")
        return self

    def templates(self) -> list[str]:
        return [message.content for message in self.input]


class PythonGrader(_Grader):
    """Calls a Python function that the operator has installed."""

    model_config = ConfigDict(title="Python")

    type: Literal["python"]
    """The kind of grader."""
    name: Label
    """The installed grader to call: the name of a file in `LORAWORKS_GRADERS`, without `.py`."""
    timeout_seconds: _Timeout = 30
    """How long the function may take on one answer."""

    @model_validator(mode="wrap")  # so that it comes before the check for unknown settings
    @classmethod
    def _no_code(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, Mapping) and "source" in data:
            raise FieldError(
                "source",
                "is refused, because no request may carry code to run. Ask the operator to save it as "
                'NAME.py in the folder LORAWORKS_GRADERS, and then send {"type": "python", "name": "NAME"}.',
            )
        return handler(data)


def _of_its_type(classes: tuple[type[_Grader], ...], value: Any) -> Any:
    """Validate a grader as the class that its `type` names, so that an error's place has no class in it."""
    if isinstance(value, classes):
        return value
    by_type = {get_args(cls.model_fields["type"].annotation)[0]: cls for cls in classes}
    if not isinstance(value, Mapping):
        advice = " (a function goes in the argument `grader` of loraworks.train)" if callable(value) else ""
        raise ValueError(f"should be a mapping of settings with a type, such as string_check{advice}")
    if not isinstance(name := value.get("type"), str) or name not in by_type:
        hint = did_you_mean(name[:60], by_type) if isinstance(name, str) else ""
        raise FieldError("type", f"should be one of {', '.join(by_type)}.{_HINTS.get(str(name), hint)}")
    return by_type[name].model_validate({key: each for key, each in value.items() if each is not None})


_Single = (
    StringCheckGrader
    | TextSimilarityGrader
    | PatternGrader
    | NumberGrader
    | JsonSchemaGrader
    | ToolCallGrader
    | ScoreModelGrader
    | PythonGrader
)
SingleGrader = Annotated[
    _Single, Field(discriminator="type"), BeforeValidator(partial(_of_its_type, get_args(_Single)))
]
_Key = Annotated[
    str,
    Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$"),
    expect("a name of letters, digits and _ that starts with no digit"),
]


class MultiGrader(_Grader):
    """Combines the scores of several graders with a formula."""

    model_config = ConfigDict(title="Several graders")

    type: Literal["multi"]
    """The kind of grader."""
    graders: Annotated[dict[_Key, SingleGrader], Field(min_length=1, max_length=MAX_PARTS)]
    """The graders to combine, each under the key that the formula and the metrics call it by."""
    calculate_output: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=2000)]
    """The formula for the reward, such as `0.8 * correct + 0.2 * format`. It may use `+ - * / ^`, `min`,
    `max`, `abs`, `floor`, `ceil`, `exp`, `sqrt` and `log`."""

    @field_validator("graders", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        """OpenAI's client declares a single grader here. The formula calls that one by its name."""
        if isinstance(value, Mapping) and isinstance(value.get("type"), str):
            return {re.sub(r"\W", "_", str(value.get("name") or value["type"])): value}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            parse_formula(self.calculate_output, self.graders)
        except ValueError as error:
            raise FieldError("calculate_output", str(error)) from None
        return self

    def parts(self) -> Mapping[str, SingleGrader]:
        return self.graders


GRADER_CLASSES: tuple[type[_Grader], ...] = (*get_args(_Single), MultiGrader)
Grader = Annotated[
    _Single | MultiGrader, Field(discriminator="type"), BeforeValidator(partial(_of_its_type, GRADER_CLASSES))
]


def judges_in(graders: Mapping[str, Grader]) -> Iterator[tuple[str, ScoreModelGrader]]:
    """Given graders by their settings, yield each `score_model` among them with its model's setting."""
    for param, grader in graders.items():
        for key, part in grader.parts().items():
            if isinstance(part, ScoreModelGrader):
                yield (f"{param}.model" if part is grader else f"{param}.graders.{key}.model"), part
