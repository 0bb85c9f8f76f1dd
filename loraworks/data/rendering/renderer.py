"""Rendering a conversation as text, with the spans of it that are trained.

A turn's span is everything that the model must generate at inference: from the end of the generation prompt
through the end-of-turn token. Spans are found by comparing renderings, so the template needs no tags.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import NamedTuple

from loraworks.data.readers.rows import RowError
from loraworks.data.records.pictures import as_parts
from loraworks.data.records.record import Message, PictureFile, Tools, pictures_of
from loraworks.data.rendering.alignment import (
    completion_after,
    lacks_reasoning,
    shared_length,
    with_reasoning,
)
from loraworks.data.rendering.differences import Differences
from loraworks.data.rendering.dropped_text import check_completion, dropped_message_error
from loraworks.data.rendering.reasoning import THINK
from loraworks.data.rendering.templates import ChatTemplate
from loraworks.errors import SpecError
from loraworks.spec.template_kwargs import TemplateKwargs, check_template_kwargs

Span = tuple[int, int]  # the start and the end of a range of characters, or later of tokens

_Render = Callable[..., str]  # `ChatTemplate.render` with one conversation's source, tools and kwargs
_CACHED_SHAPES = 1024
_JOINED_CHARS = 3  # enough of a turn to tell whether its first token takes in the end of the prompt


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    side: int = 1  # -1 for the rejected answer of a preference pair
    pictures: tuple[PictureFile, ...] = ()  # the text has the model's token for each


class TemplateDropsPictures(SpecError):
    """The chat template is one for text alone, as some models have beside their processor's."""


class _WholeConversation(NamedTuple):
    """How the template's rendering of a whole conversation differs from its turns at inference."""

    last_turn_differs: bool
    earlier_turn: tuple[str, str] | None  # the first one that differs: its own text, and the conversation's


class Renderer:
    """Renders one dataset's conversations, and records the fallbacks and the differences that they meet.

    Unless `aligned`, turns are trained as the template renders them, which is what the first release did.
    """

    def __init__(
        self,
        template: ChatTemplate,
        train_on: str,
        aligned: bool = True,
        picture_token: Callable[[], str] = str,
    ) -> None:
        self.template, self.aligned, self._picture_token = template, aligned, picture_token
        self.fallbacks_used: set[str] = set()
        self.differences = Differences()
        self.realigned = False  # whether alignment has changed any turn's text or tokens
        self._train_on = train_on
        self._dropped_message_error = lru_cache(_CACHED_SHAPES)(partial(dropped_message_error, template))
        self._joins = lru_cache(_CACHED_SHAPES)(template.joins)
        self._whole_by_shape: dict[Hashable, _WholeConversation] = {}

    def render(
        self, messages: list[Message], tools: Tools, first: int = 0, kwargs: TemplateKwargs | None = None
    ) -> list[Rendered]:
        """Return one text, or one for each trained turn if the template rewrites earlier turns.

        Turns before `first` are only context. `kwargs` are the row's own variables for the template.
        """
        trained = trained_turns(messages, first)
        everything = self._train_on == "all" and not first
        if not trained and not everything:
            return []
        messages = [_for_template(m) for m in (messages if everything else messages[: trained[-1] + 1])]
        source, render = self._prepare(messages, tools, kwargs)
        if error := self._dropped_message_error(source, tuple(m["role"] for m in messages)):
            raise RowError(error)
        if everything:
            text = self._whole_conversation(render, messages, (source, bool(tools), repr(kwargs)))
            return [Rendered(text, [(0, len(text))], pictures=pictures_of(messages))]

        chosen = trained[-1:] if self._train_on == "last_assistant" else trained
        turns = [self._turn(render, messages[: i + 1]) for i in chosen]
        whole = turns[-1].text
        if all(self._continues(whole, turn) for turn in turns[:-1]):
            return [turns[-1]._replace(spans=[turn.spans[0] for turn in turns])]
        return turns

    def prompt(self, messages: list[Message], tools: Tools, kwargs: TemplateKwargs | None = None) -> Rendered:
        """Render a conversation with nothing to train, and end it in the generation prompt if one is due."""
        messages = list(map(_for_template, messages))
        _, render = self._prepare(messages, tools, kwargs)
        text = render(messages, prompt=messages[-1]["role"] != "assistant")
        return Rendered(text, [], pictures=pictures_of(messages))

    def _prepare(
        self, messages: list[Message], tools: Tools, kwargs: TemplateKwargs | None
    ) -> tuple[str, _Render]:
        """Return the template text that this conversation needs, and a function that renders with it."""
        fallbacks = self.template.fallbacks_for(messages, tools)
        self.fallbacks_used.update(fallbacks)
        source, variables = self.template.source(fallbacks), self._variables(kwargs) if kwargs else None
        render = partial(self.template.render, source, tools=tools, kwargs=variables)
        return source, partial(self._with_pictures, render) if pictures_of(messages) else render

    def _with_pictures(self, render: _Render, messages: list[Message], **options: bool) -> str:
        token = self._picture_token()
        if not self.template.writes_picture(token):
            raise TemplateDropsPictures(
                f"The chat template does not write {token} for a picture, so the model would not see it. Set "
                "chat_template to one that reads image parts, or leave that setting out.",
                "chat_template",
            )
        text = render([as_parts(message, lambda _: {"type": "image"}) for message in messages], **options)
        if (extra := text.count(token) - len(pictures_of(messages))) > 0:
            raise RowError(f"its text has {token}, which this model keeps for pictures. Remove it.")
        if extra:
            raise RowError("the chat template would drop some of its pictures.")
        return text

    def _variables(self, kwargs: TemplateKwargs) -> TemplateKwargs:
        try:
            check_template_kwargs(kwargs)
        except ValueError as error:
            raise RowError(f'"chat_template_kwargs" {error}.') from None
        # A table gives a row null for each variable that only other rows set.
        given = {name: value for name, value in kwargs.items() if value is not None}
        for name, value in given.items():
            if self.template.default_kwargs.get(name) != value:
                self.differences.row_variable(name, name in self.template.variables)
        return {name: value for name, value in given.items() if name in self.template.variables}

    def _turn(self, render: _Render, messages: list[Message]) -> Rendered:
        """Return the inference prompt of the last message, followed by what the model must generate."""
        message, text = messages[-1], render(messages)
        if len(messages) == 1:  # with nothing before it, the turn has no inference prompt
            start = _answer_start(render, messages, text)
        elif text.startswith(prompt := render(messages[:-1], prompt=True)) and not (
            self.aligned and _may_reason(message) and lacks_reasoning(message, text[len(prompt) :])
        ):
            start = len(prompt)
        elif not self.aligned:
            start = _answer_start(render, messages, text)
            self.differences.not_aligned()
        else:
            prompt, completion = self._align(render, messages, prompt, text)
            text, start, self.realigned = prompt + completion, len(prompt), True
        trailer = self.template.trailer
        end = len(text) - len(trailer) if text.endswith(trailer) else len(text.rstrip())
        if len(message) > 2 or message["content"].strip() not in text[start:end]:
            check_completion(message, text[start:end], len(messages))
        return Rendered(text, [(start, end)], pictures=pictures_of(messages))

    def _align(self, render: _Render, messages: list[Message], prompt: str, text: str) -> tuple[str, str]:
        """Return the prompt and the completion for a turn whose `text` does not continue `prompt` rightly."""
        syntax, message = self.template.reasoning, messages[-1]
        prefill = syntax.prefill(prompt)
        context = prompt.removesuffix(prefill)
        start = len(context) if text.startswith(context) else _turn_start(render, messages, context, text)
        completion = completion_after(prefill, text[start:], message, syntax)
        if completion is not None:
            return prompt, completion
        self.differences.reasoning_is_off(prefill, self.template.variables)
        return context, with_reasoning(text[start:], message, syntax)

    def _continues(self, text: str, turn: Rendered) -> bool:
        """Return whether the longer `text` starts with the tokens that `turn` is trained on."""
        start, end = turn.spans[0]
        if not text.startswith(turn.text[:end]):
            return False
        # A token that joins the prompt's reasoning tags to the turn is split to train it, but not in history.
        prefill = self.template.reasoning.prefill(turn.text[:start])
        return not (
            prefill and self.aligned and self._joins(prefill, turn.text[start : start + _JOINED_CHARS])
        )

    def _whole_conversation(self, render: _Render, messages: list[Message], settings: Hashable) -> str:
        """Render for `train_on: all`. One conversation of each shape is compared with inference."""
        shape = settings, *((m["role"], _may_reason(m), len(m.get("tool_calls", ()))) for m in messages)
        if not (found := self._whole_by_shape.get(shape)):
            found = self._compare_whole(render, messages)
            if len(self._whole_by_shape) < _CACHED_SHAPES:
                self._whole_by_shape[shape] = found
        if found.earlier_turn:
            self.differences.whole_conversation(*found.earlier_turn)
        return self._turn(render, messages).text if found.last_turn_differs else render(messages)

    def _compare_whole(self, render: _Render, messages: list[Message]) -> _WholeConversation:
        uncounted, text = Renderer(self.template, "assistant"), render(messages)
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [uncounted._turn(render, messages[: i + 1]) for i in answers]
        last_differs = False
        if messages[-1]["role"] == "assistant":
            last = turns.pop().text
            text, last_differs = last, last != text or bool(uncounted.differences.notes())
        earlier = next(((t.text, text) for t in turns if not text.startswith(t.text[: t.spans[0][1]])), None)
        return _WholeConversation(last_differs, earlier)


def trained_turns(messages: list[Message], first: int) -> list[int]:
    return [
        i for i, m in enumerate(messages) if i >= first and m["role"] == "assistant" and m.get("weight", 1)
    ]


def _may_reason(message: Message) -> bool:
    return "reasoning_content" in message or THINK.close in message["content"]


def _answer_start(render: _Render, messages: list[Message], text: str) -> int:
    """Find where the last answer starts in `text`, by comparing it with two other answers."""
    others = [render([*messages[:-1], {"role": "assistant", "content": content}]) for content in "12"]
    return shared_length(text, *others)


def _turn_start(render: _Render, messages: list[Message], context: str, text: str) -> int:
    """Find where the last turn starts after its header, if `text` renders the earlier turns differently."""
    header = context[shared_length(context, render(messages[:-1])) :]
    # What the turn adds is its own text and its end, so its header is the last one before its answer starts.
    answer = _answer_start(render, messages, text)
    found = text.rfind(header, 0, answer) if header else -1
    return found + len(header) if found >= 0 else answer


def _for_template(message: Message) -> Message:
    if "reasoning_content" in message:  # templates know it by either name
        message = message | {"thinking": message["reasoning_content"]}
    return message
