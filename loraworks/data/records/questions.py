"""The wording of the questions about unused fields. Each gives the setting that uses the field, if any."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from loraworks.data.records.field_names import Hint
from loraworks.data.records.messages import role_of
from loraworks.data.records.record import Record
from loraworks.data.records.values import as_flag, parsed_if_possible


class Concern(Enum):
    MEDIA = auto()
    FLAG = auto()
    WEIGHT = auto()
    MASK = auto()
    ARGUMENTS = auto()
    TEXT = auto()


@dataclass(frozen=True)
class Finding:
    """An unused field that may change what should be learnt, and the row in which it was found."""

    concern: Concern
    path: str
    hint: Hint
    value: Any
    record: Record
    columns: Mapping[str, str]  # the column of each part that the row's shape used


# For a text with this hint: what it seems to be, and the part that would use it.
_TEXT_USES = {
    Hint.CONTEXT: ("context that the prompt lacks", "passage"),
    Hint.REMARK: ("context that the prompt lacks", "passage"),
    Hint.CHOICES: ("the choices of a question", "choices"),
    Hint.PROMPT: ("a prompt that differs from the one that is trained", "passage"),
    Hint.ANSWER: ("the real answer", "completion"),
    Hint.REASONING: ("the reasoning behind the answer", "reasoning"),
    Hint.REJECTED: ("the rejected answer of a preference pair", "rejected"),
    Hint.SYSTEM: ("a system prompt", "system"),
    Hint.HISTORY: ("the earlier turns of the conversation", "history"),
    Hint.TOOLS: ("the tools that may be called", "tools"),
    Hint.MESSAGES: ("more of the conversation", "messages"),
    Hint.TEXT: ("text that the other columns lack", "text"),
    Hint.TOKEN_IDS: ("the same example as token ids", "input_ids"),
}


def explain(findings: Sequence[Finding], ignored: Sequence[str]) -> str:
    """Return the error message for all of a dataset's questions."""
    lines = [f'{each.record.place}: "{each.path[:100]}" {_question(each)}' for each in findings]
    listed = ", ".join(map(quoted, [*ignored, *(each.path[:1000] for each in findings)]))
    them = "it has" if len(findings) == 1 else "they have"
    return "\n".join(
        [*lines, f"If {them} no bearing on what should be learnt, set ignore_columns=[{listed}]."]
    )


def quoted(name: str) -> str:
    """Return a name so that YAML reads it as the same text."""
    plain = re.fullmatch(r"[^\W\d][\w.]*", name) and name.lower() not in (
        "yes",
        "no",
        "on",
        "off",
        "true",
        "false",
        "null",
    )
    return name if plain else json.dumps(name, ensure_ascii=False)


def _question(finding: Finding) -> str:
    path = quoted(finding.path)
    match finding.concern:
        case Concern.MEDIA:
            return (
                "holds pictures or other media that would be missing from the examples. Sound and video are "
                f"not read. Pictures need a prompt and an answer: set columns.images={path}, columns.prompt "
                "and columns.completion."
            )
        case Concern.ARGUMENTS:
            return 'may hold the arguments of a tool call that has none. If so, rename it to "arguments".'
        case Concern.WEIGHT:
            return (
                f"is {str(finding.value)[:20]}, but an example is either trained in full or not at all. "
                "To weigh groups of examples, split the file and give each entry of datasets a weight."
            )
        case Concern.MASK:
            return _about_mask(finding, path)
        case Concern.FLAG:
            return _about_flag(finding, path)
    return _about_text(finding, path)


def _about_mask(finding: Finding, path: str) -> str:
    problem, mask = "seems to say which parts are trained.", parsed_if_possible(finding.value)
    marks_prompt = re.search("prompt|input|source|user|ignore|pad", finding.path, re.IGNORECASE)
    if isinstance(mask, list) and not marks_prompt and all(as_flag(each) is not None for each in mask):
        if len(mask) == len(finding.record.input_ids or ()):
            return f"{problem} If 1 marks the tokens to train, set columns.loss_mask={path}."
        if "messages" in finding.columns and len(finding.record.turns()) - len(mask) in (0, 1):
            return f"{problem} If 1 marks the turns to train, set columns.train_if={path}."
    return (
        f'{problem} Mark whole turns with "weight": 0, or give input_ids with a loss_mask of 0s and 1s, '
        "one example in each row."
    )


def _about_flag(finding: Finding, path: str) -> str:
    shown = json.dumps(finding.value, ensure_ascii=False)
    train_if, skip_if = f"set columns.train_if={path}", f"set columns.skip_if={path}"
    if {"content", "parts", "tool_calls"}.intersection(finding.path.split(".")[1:-1]):
        return (
            f"is {shown} on one part of a turn, but a turn is either trained in full or not at all. To leave "
            'the turn out, give it "weight": 0.'
        )
    if finding.hint in (Hint.BAD_IF_TRUE, Hint.REJECTED):
        return (
            f"is {shown}, which may mark something that should not be learnt. To leave that out, {skip_if}."
        )
    if finding.hint in (Hint.GOOD_IF_TRUE, Hint.WEIGHT):
        is_of_the_answer = finding.record.messages and not finding.record.chosen
        is_of_the_answer = is_of_the_answer and finding.path.partition(".")[0] not in finding.columns.values()
        kto = f" To learn from both kinds, set objective=kto and columns.label={path}."
        return (
            f"is {shown}, which may mark a bad answer that would be learnt as a good one. "
            f"To train only on the good ones, {train_if}.{kto if is_of_the_answer else ''}"
        )
    if as_flag(finding.value):  # no example says false, and one with no flag is trained
        return (
            f"is a flag on some examples only. If it marks those to leave out, {skip_if}; if it marks the "
            f"only ones to train, make it false on the others, and {train_if}."
        )
    return (
        f"is a flag that differs between examples, and may say which to learn from. If true marks those to "
        f"train, {train_if}; if it marks those to leave out, {skip_if}."
    )


def _about_text(finding: Finding, path: str) -> str:
    seems, part = _TEXT_USES.get(finding.hint, ("context or the real answer", None))
    columns, problem = finding.columns, f"is not used, but seems to be {seems}."
    if finding.hint is Hint.ONE_CHOICE:
        return (
            "is not used, but seems to be one of a question's choices. Put them all in a list named "
            '"choices", and give the answer as a letter, or list them all in the prompt with a template in '
            "columns.prompt."
        )
    if "." in finding.path and finding.path.partition(".")[0] in columns.values():
        return f"{problem} To train on it, move it into a message's content or into a column of its own."
    if "text" in columns and part not in ("messages", "input_ids"):
        text = quoted(columns["text"])
        if finding.record.targets:
            return f"{problem} To read both texts, set columns.text={text} and columns.text_pair={path}."
        prompt, answer = (text, path) if part in ("completion", "reasoning") else (path, text)
        settings = f"columns.prompt={prompt} and columns.completion={answer}"
        return f"{problem} To train on {answer} as the answer to {prompt}, set {settings}."
    as_context = f"columns.passage={path}"
    if "passage" in columns:
        both = f"{{{columns['passage']}}}\n\n{{{finding.path}}}"
        as_context = f"columns.passage={json.dumps(both, ensure_ascii=False)}"
    if "prompt" not in columns and part in ("completion", "choices", "history", "rejected", None):
        return f"{problem} To train on it, write it into the conversation."
    if part is None:
        as_answer = f"to train it as the answer, set columns.completion={path}"
        return f"{problem} To put it before the prompt, set {as_context}; {as_answer}."
    if part == "passage" and "messages" in columns and "system" not in columns:
        return (
            f"{problem} To put it before the last user turn, set {as_context}; if it is a system prompt, "
            f"set columns.system={path}."
        )
    if part == "passage":
        return f"{problem} To put it before the prompt, set {as_context}."
    if part == "rejected":
        chosen = quoted(columns.get("completion") or columns["chosen"])
        return f"{problem} To train with DPO, set columns.chosen={chosen} and columns.rejected={path}."
    if part == "messages" and not _is_whole_conversation(finding.value):
        return f'{problem} To train on it, write each path through the replies as one "messages" list.'
    instead = " instead" if part in ("completion", "messages", "text", "input_ids") else ""
    return f"{problem} To train on it{instead}, set columns.{part}={path}."


def _is_whole_conversation(value: Any) -> bool:
    items = parsed_if_possible(value)
    roles = [role_of(item) for item in items] if isinstance(items, list) else []
    return "assistant" in roles and roles[0] in ("system", "user")
