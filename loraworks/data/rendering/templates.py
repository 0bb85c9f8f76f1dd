"""The chat template that a job uses. What it supports is found by rendering small conversations."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any

from jinja2 import meta
from transformers import PreTrainedTokenizerBase

from loraworks.data.readers.rows import RowError
from loraworks.data.records.record import Message, Tools
from loraworks.data.rendering import template_fallbacks
from loraworks.data.rendering.budget import RenderBudget, compile_template
from loraworks.data.rendering.reasoning import THINK, reasoning_syntax
from loraworks.data.rendering.responses import ResponseFormat
from loraworks.data.rendering.template_fallbacks import FALLBACKS
from loraworks.data.rendering.tool_calls import tool_call_syntax
from loraworks.errors import ModelError, SpecError, did_you_mean, first_line
from loraworks.spec.template_kwargs import TemplateKwargs

# Marks that stand for the parts of a conversation, so that each can be found in the rendered text.
_USER, _ANSWER, _EXTRA, _REPLY, _TOOL = "lwQuestion", "lwAnswer", "lwExtra", "lwReply", "lwTool"
_QUESTION: Message = {"role": "user", "content": _USER}
_ANSWERED: Message = {"role": "assistant", "content": _ANSWER}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"x": _EXTRA}}}
_TOOL_USE: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _REPLY},
    _ANSWERED,
]
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}


class ChatTemplate:
    """The model's chat template or the spec's, with the fallbacks that it needs.

    `kwargs` are written into the template's text as defaults, so that they are exported with it.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, supplied: str | None, kwargs: TemplateKwargs | None = None
    ) -> None:
        self.notes: list[str] = []
        self.default_kwargs = kwargs or {}
        self._tokenizer, self._special_tokens = tokenizer, dict(tokenizer.special_tokens_map)
        self._budget = RenderBudget()
        self._contexts: dict[str, dict[str, Any]] = {}
        self.writes_picture = cache(self._writes_picture)
        self._original = supplied or _own_template(tokenizer) or self._plain(tokenizer)
        self._base = template_fallbacks.defaults(self.default_kwargs) + self._original
        if self._reads_only_parts():
            self._base = template_fallbacks.TEXT_AS_PARTS + self._base
            self.notes.append(
                "The chat template reads only lists of content parts, so each text is given to it as one "
                "part. The exported template does the same."
            )
        try:
            closing = self._after_answer()
        except RowError as error:
            if kwargs and self._try([_QUESTION, _ANSWERED], source=self._original) is not None:
                self._refuse_unread(kwargs)
                raise SpecError(
                    f"chat_template_kwargs cannot be used: {error}", "chat_template_kwargs"
                ) from None
            if supplied:
                raise SpecError(f"chat_template cannot be used: {error}", "chat_template") from None
            raise ModelError(f"The model cannot be trained on conversations: {error}", "base_model") from None
        self._refuse_unread(self.default_kwargs)
        if not closing.strip() and tokenizer.eos_token:
            self._base = self._base.removesuffix("\n") + "{{ '' }}" + template_fallbacks.END_OF_ANSWER
            self.notes.append(
                f"The chat template does not end an answer, so {tokenizer.eos_token} is added to it."
            )
            closing = self._after_answer()

        reasoned = self._try([_QUESTION, _ANSWERED | {"reasoning_content": _EXTRA, "thinking": _EXTRA}]) or ""
        self.reasoning = reasoning_syntax(self._original, reasoned, _EXTRA)

        # What follows an answer is its terminator, which is trained, and then a trailer, which is not.
        added = tokenizer.get_added_vocab()
        ends = [(closing.index(t), -len(t), t) for t in added if t.strip() and t in closing]
        ends = [end for end in ends if end[2] != self.reasoning.close] or ends  # it must not stop at that
        self.terminator: str = min(ends)[2] if ends else closing.rstrip()
        self.terminator_id: int | None = added.get(self.terminator)
        self.trailer = closing.partition(self.terminator)[2] if self.terminator else closing

        has_tools = all(mark in self._try_tool(description=_TOOL) for mark in (_TOOL, _EXTRA, _REPLY))
        lacks = {
            "reasoning": _EXTRA not in reasoned and self._keeps_think_tags(),
            "tools": not has_tools,
            "descriptions": has_tools and not self._try_tool(),
            "system": self._lacks_system(),
        }
        self._lacks = {name for name, lacking in lacks.items() if lacking}
        self._with_fallbacks = (
            "".join(FALLBACKS[name].jinja for name in FALLBACKS if lacks[name]) + self._base
        )

    def source(self, fallbacks_used: Sequence[str]) -> str:
        """Return the template's Jinja text. It has its fallbacks only if a conversation needs one."""
        return self._with_fallbacks if fallbacks_used else self._base

    @staticmethod
    def notes_on(fallbacks_used: Sequence[str]) -> list[str]:
        return [f"{FALLBACKS[name].note} The exported template does the same." for name in fallbacks_used]

    def fallbacks_for(self, messages: list[Message], tools: Tools) -> list[str]:
        """Return the names of the fallbacks that this conversation needs."""
        needs = {"tools"} if tools else set()
        if tools and not all(tool["function"].get("description") is not None for tool in tools):
            needs.add("descriptions")
        for message in messages:
            if message["role"] == "tool" or "tool_calls" in message:
                needs.add("tools")
            if "reasoning_content" in message:
                needs.add("reasoning")
        if messages[0]["role"] == "system" or (tools and "tools" in self._lacks):
            needs.add("system")
        return sorted(needs & self._lacks)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads from its caller."""
        syntax_tree = compile_template("").environment.parse(self._original)
        return frozenset(meta.find_undeclared_variables(syntax_tree))

    def unread_variable(self, names: Iterable[str]) -> str | None:
        """Describe the first of these variables that would have no effect, if there is one."""
        for name in names:
            if name not in self.variables:
                return (
                    f"chat_template_kwargs sets {name[:40]}, which the chat template does not read. Leave it "
                    f"out.{did_you_mean(name, sorted(self.variables))}"
                )
        return None

    @cached_property
    def response_format(self) -> ResponseFormat:
        """The markup of the turns that a model trained with this template generates."""
        rendered = "" if "tools" in self._lacks else self._try_tool(_TOOL_USE[:2], description=_TOOL)
        return ResponseFormat(
            self._tokenizer, self.reasoning, tool_call_syntax(rendered.rpartition(_USER)[2])
        )

    def render(
        self,
        source: str,
        messages: list[Message],
        tools: Tools = None,
        *,
        prompt: bool = False,
        kwargs: TemplateKwargs | None = None,
    ) -> str:
        """Render in Jinja's sandbox as `apply_chat_template` does, but without copying the messages first.

        That copy costs as much as the rendering. The tests in tests/data/rendering compare the two.
        """
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, **(kwargs or {})}

        def render() -> str:
            template = compile_template(source)
            if source not in self._contexts:
                self._contexts[source] = {**template.globals, **self._special_tokens, "documents": None}
            context = template.new_context(self._contexts[source] | given, shared=True)
            return "".join(template.root_render_func(context))

        try:
            return self._budget.run(render, given)
        except SpecError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template refuses it ({first_line(error)}).") from None

    def joins(self, before: str, after: str) -> bool:
        """Return whether `before` is tokenised differently when `after` follows it."""
        alone, together = self._tokenizer([before, before + after], add_special_tokens=False)["input_ids"]
        return together[: len(alone)] != alone

    def _writes_picture(self, token: str) -> bool:
        parts = [{"type": "image"}, {"type": "text", "text": _USER}]
        return (self._try([_QUESTION | {"content": parts}], prompt=True) or "").count(token) == 1

    def _refuse_unread(self, kwargs: TemplateKwargs) -> None:
        if problem := self.unread_variable(kwargs):
            raise SpecError(problem, "chat_template_kwargs")

    def _plain(self, tokenizer: PreTrainedTokenizerBase) -> str:
        if not tokenizer.eos_token:
            raise ModelError(
                "The model has neither a chat template nor an end-of-text token. Set chat_template.",
                "base_model",
            )
        self.notes.append('The model has no chat template, so a plain "User:" and "Assistant:" one is used.')
        starts = tokenizer.bos_token and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        return (template_fallbacks.START_TOKEN if starts else "") + template_fallbacks.PLAIN

    def _after_answer(self) -> str:
        """Return the text that the template renders after the content of a last answer."""
        rendered = self.render(self._base, [_QUESTION, _ANSWERED])
        for role, mark in (("user", _USER), ("assistant", _ANSWER)):
            if mark not in rendered:
                raise RowError(
                    f"the chat template would drop {role} turns. It must write each message's content."
                )
        return rendered.rpartition(_ANSWER)[2]

    def _try(
        self, messages: list[Message], tools: Tools = None, *, prompt: bool = False, source: str | None = None
    ) -> str | None:
        try:
            return self.render(source or self._base, messages, tools, prompt=prompt)
        except RowError:
            return None

    def _try_tool(self, messages: list[Message] = _TOOL_USE, **description: str) -> str:
        function = {"name": "f", **description, "parameters": _PARAMETERS}
        return self._try(messages, [{"type": "function", "function": function}]) or ""

    def _reads_only_parts(self) -> bool:
        """Return whether this is a processor's template, which drops a content that is a plain string."""

        def renders_text(source: str) -> bool:
            return _USER in (self._try([_QUESTION, _ANSWERED], source=source) or "")

        return not renders_text(self._base) and renders_text(template_fallbacks.TEXT_AS_PARTS + self._base)

    def _keeps_think_tags(self) -> bool:
        """Return whether reasoning can be passed in the answer.

        It cannot if the model has other tags, or if the template cuts it out. The renderer then puts each
        trained turn's reasoning in itself.
        """
        inline = _ANSWERED | {"content": THINK.block(_EXTRA) + _ANSWER}
        return self.reasoning == THINK and _EXTRA in (self._try([_QUESTION, inline]) or "")

    def _lacks_system(self) -> bool:
        """Return whether the template refuses the system role, or renders it only in a prompt.

        A template that silently leaves the turn out gets no fallback, and rendering refuses the row.
        """
        opening: list[Message] = [{"role": "system", "content": _EXTRA}, _QUESTION]
        whole = self._try([*opening, _ANSWERED])
        return whole is None or (_EXTRA not in whole and _EXTRA in (self._try(opening, prompt=True) or ""))


def _own_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the tokenizer's template. Its default and tool-use templates, if it has both, become one."""
    own = tokenizer.chat_template
    if not isinstance(own, dict):
        return own or None
    default = own.get("default") or next(iter(own.values()))
    if "tool_use" not in own:
        return str(default)
    with_tools, without = (re.sub(r"\n$", "", text) for text in (own["tool_use"], default))
    return (
        "{% if tools %}{{ '' }}" + with_tools + "{{ '' }}{% else %}{{ '' }}" + without + "{{ '' }}{% endif %}"
    )
