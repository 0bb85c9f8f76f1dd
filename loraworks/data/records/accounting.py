"""Accounting for the fields that a dataset's rows have and their shapes do not use.

A harmless field is named in the report. One that may change what should be learnt is a question to the
user, and stops the job. A field is judged over many rows, because one row says too little: a `label`
of 0 may be a thumbs-down or a class, and a `text` that differs from the pair once may be a typing slip.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from loraworks.data.records.field_names import Hint, hint_of, words_of
from loraworks.data.records.messages import is_message
from loraworks.data.records.questions import Concern, Finding, explain
from loraworks.data.records.record import IGNORED, Record
from loraworks.data.records.unused_fields import UnusedField
from loraworks.data.records.values import as_flag, is_blank, parsed_if_possible, texts_in
from loraworks.errors import DataError, encodable
from loraworks.spec import DataSpec

_MOST_FIELDS, _LISTED_FIELDS, _LISTED_QUESTIONS = 20_000, 100, 10
_COMPARED_TEXTS = 200  # of each field, since comparing it with the record is slow
_SENTENCE_CHARS, _PASSAGE_CHARS = 20, 200
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|\S*\.(jpe?g|png|webp|gif|bmp|mp4|mov|wav|mp3|flac)\Z", re.IGNORECASE
)
_THUMBS_DOWN = re.compile(
    r"thumbs?[ _-]?down|dislike|down|👎|bad|wrong|rejected|incorrect|undesirable|unhelpful", re.IGNORECASE
)
_ABOUT_ONE_SIDE = re.compile("chosen|rejected|preferred", re.IGNORECASE)
_FLAG_HINTS = (Hint.GOOD_IF_TRUE, Hint.BAD_IF_TRUE, Hint.MASK, Hint.WEIGHT)
# Once `columns` names one of these parts, the user has chosen between the columns that could play it.
_WHOLE_ROW = ("text", "input_ids")
_SETTLED_BY = {
    **dict.fromkeys((Hint.PROMPT, Hint.SYSTEM), ("prompt", "messages", *_WHOLE_ROW)),
    **dict.fromkeys(
        (Hint.ANSWER, Hint.REASONING, Hint.REJECTED, Hint.MESSAGES, Hint.TEXT, Hint.TOKEN_IDS, Hint.NONE),
        ("completion", "chosen", "messages", *_WHOLE_ROW),
    ),
    Hint.REMARK: ("prompt", "messages", *_WHOLE_ROW),
}


@dataclass(slots=True)
class _Field:
    """What has been seen of one unused field."""

    hint: Hint
    in_messages: bool
    count: int = 0
    certain: Finding | None = None  # a single value that is enough to ask about
    flags: dict[bool, Finding] = field(default_factory=dict)  # where each was first seen
    only_flags: bool = True
    compared: int = 0
    unexplained: int = 0  # how many of the compared texts the record lacks
    first_unexplained: Finding | None = None


class UnusedFieldChecker:
    """Call `add` for each record, and `raise_questions` from time to time and at the end."""

    def __init__(self, spec: DataSpec, given: Collection[str], used_paths: Collection[str]) -> None:
        """`given` has the parts that `columns` names, and `used_paths` what other settings read."""
        self._spec, self._given, self._used_paths = spec, given, used_paths
        self._fields: dict[str, _Field] = {}
        self._named: dict[str, None] = {}  # in the order in which they were first seen
        self._harmless: set[str] = set()  # the paths that need no further look
        self._last_texts: dict[str, str] = {}  # by path: a text that need not be examined if it comes again
        self._rows = self._answers = 0
        self.ignored_found: set[str] = set()

    def add(self, unused: Iterable[UnusedField], record: Record, columns: Mapping[str, str]) -> None:
        self._rows += 1
        for message in record.messages or ():
            self._answers += message["role"] == "assistant"
        for each in unused:
            if each.path in self._harmless:
                continue
            if type(each.value) is str and self._last_texts.get(each.path) == each.value:
                continue
            if each.path not in self._used_paths:
                if len(self._named) < _MOST_FIELDS:
                    self._named[each.path] = None
                self._examine(each, record, columns)

    def _examine(
        self, unused: UnusedField, record: Record, columns: Mapping[str, str], inner: Hint | None = None
    ) -> None:
        """`inner` is the hint of a key of an unused object, where only flags, media and passages count."""
        path, value, level = unused
        name = path.rpartition(".")[2]
        if self._spec.ignore_columns and (ignored := {path, name}.intersection(self._spec.ignore_columns)):
            self.ignored_found |= ignored
            return
        if is_blank(value) or value == "[]":
            return
        if not (seen := self._fields.get(path)):
            if len(self._fields) == _MOST_FIELDS:
                return
            seen = self._fields[path] = _Field(inner or hint_of(name), level != "column")
        seen.count += 1
        hint, is_metadata = seen.hint, name.lower().endswith(("meta", "metadata", "info"))
        if is_metadata or hint is Hint.NONE or hint in _FLAG_HINTS:
            for key, item, meaning in _telling_keys(value, hint, is_metadata):
                self._examine(UnusedField(f"{path}.{key}", item, level), record, columns, meaning)
        elif hint is Hint.HARMLESS or (hint is Hint.REMARK and seen.compared == _COMPARED_TEXTS):
            self._harmless.add(path)
        if hint is Hint.HARMLESS or seen.certain:
            return

        def finding(concern: Concern) -> Finding:
            return Finding(concern, path, hint, value, record, columns)

        if level == "arguments":
            seen.certain = finding(Concern.ARGUMENTS)
        elif concern := _concern_of_value(hint, name, value, record):
            seen.certain = finding(concern)
        elif (flag := _flag(hint, name, value, record)) is not None:
            if flag not in seen.flags and not (self._spec.heads and record.text is not None):
                seen.flags[flag] = finding(Concern.FLAG)  # beside a labelled text, it is another label
            if isinstance(value, str) and _THUMBS_DOWN.match(value) and False in seen.flags:
                seen.certain = finding(Concern.FLAG)
        else:
            seen.only_flags = False
            if seen.compared == _COMPARED_TEXTS and isinstance(value, str):
                self._last_texts[path] = value
            may_be_text = inner in (None, Hint.CONTEXT)
            if may_be_text and seen.compared < _COMPARED_TEXTS and not self._is_settled(hint, record):
                seen.compared += 1
                if _is_missing_text(hint, name, value, record, columns):
                    seen.unexplained += 1
                    seen.first_unexplained = seen.first_unexplained or finding(Concern.TEXT)

    def _is_settled(self, hint: Hint, record: Record) -> bool:
        if record.chosen is not None and hint in (Hint.ANSWER, Hint.REASONING, Hint.MESSAGES, Hint.TEXT):
            return True  # a preference pair has its two answers
        return any(part in self._given for part in _SETTLED_BY.get(hint, _WHOLE_ROW))

    def _question(self, seen: _Field) -> Finding | None:
        if self._spec.reads_prompts():  # any text or flag may be there for the grader
            is_in_prompt = seen.certain and seen.certain.concern in (Concern.MEDIA, Concern.ARGUMENTS)
            return seen.certain if is_in_prompt else None
        if seen.certain:
            return seen.certain
        if seen.flags and seen.only_flags:
            if seen.hint is Hint.BAD_IF_TRUE or seen.hint is Hint.REJECTED:
                return seen.flags.get(True)
            if seen.hint in (Hint.GOOD_IF_TRUE, Hint.WEIGHT):
                return seen.flags.get(False)
            # A flag of unknown meaning matters only if it tells some rows or turns from others.
            if seen.in_messages and (len(seen.flags) > 1 or seen.count < self._answers):
                return seen.flags.get(False) or seen.flags[True]
            if not seen.in_messages and (len(seen.flags) > 1 or seen.count < self._rows):
                return seen.flags.get(False)
        return seen.first_unexplained if seen.unexplained * 2 > seen.compared else None

    def raise_questions(self) -> None:
        found = [finding for seen in self._fields.values() if (finding := self._question(seen))]
        if found:
            message = explain(found[:_LISTED_QUESTIONS], self._spec.ignore_columns)
            raise DataError(encodable(message), "ignore_columns")

    def note(self) -> str | None:
        """Return the report's sentence about the unused fields, if there are any."""
        names = [name[:100] for name in self._named]
        if not names:
            return None
        more = f", and {len(names) - _LISTED_FIELDS:,} more" if len(names) > _LISTED_FIELDS else ""
        use = (
            "not in the prompt, so only a grader can read them" if self._spec.reads_prompts() else "not used"
        )
        return encodable(f"these columns are {use}: {', '.join(names[:_LISTED_FIELDS])}{more}.")


def _telling_keys(value: Any, outer: Hint, is_metadata: bool) -> Iterator[tuple[str, Any, Hint]]:
    """Yield the keys of an unused object that are worth a look, each with its value and its hint."""
    value = parsed_if_possible(value)
    for key, item in value.items() if isinstance(value, dict) else ():
        # As in "feedback": {"value": false}.
        hint = outer if outer in _FLAG_HINTS and key in ("value", "type", "result") else hint_of(key)
        is_passage = is_metadata and hint is Hint.CONTEXT and sum(map(len, texts_in(item))) >= _PASSAGE_CHARS
        if is_passage or hint in _FLAG_HINTS or hint is Hint.MEDIA or isinstance(item, dict):
            yield key, item, hint


def _concern_of_value(hint: Hint, name: str, value: Any, record: Record) -> Concern | None:
    """Return the concern that a single value raises, whatever the other rows hold."""
    if isinstance(value, bytes) or (hint is Hint.MEDIA and not isinstance(value, int | float)):
        return Concern.MEDIA
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, str) and hint in (Hint.NONE, Hint.FILE) and _MEDIA_FILE.match(first[:2000]):
        return Concern.MEDIA
    if hint is Hint.PROMPT_LENGTH and record.labels and IGNORED not in record.labels:
        return Concern.MASK
    if hint is Hint.WEIGHT and as_flag(value) is None and re.fullmatch(r"-?[\d.]+", str(value)):
        return Concern.WEIGHT
    if hint in _FLAG_HINTS and isinstance(listed := parsed_if_possible(value), list):
        is_class = name == "labels" and record.input_ids is None and IGNORED not in listed
        flags = [as_flag(item) for item in listed]
        if hint in (Hint.MASK, Hint.WEIGHT) and not is_class and not all(flags):
            return Concern.MASK
        if (
            False in flags
            and None not in flags
            and len(listed) in (len(record.turns()), len(record.input_ids or ()))
        ):
            return Concern.MASK
    return None


def _flag(hint: Hint, name: str, value: Any, record: Record) -> bool | None:
    """Under a name that suggests a flag, 0 and "bad" count as false too. Otherwise only `false` does."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and len(value) < 20:
        word = value.strip().lower()
        if word in ("true", "false") or (word.startswith("thumbs") and as_flag(word) is not None):
            return as_flag(word)
        if word in ("positive", "negative") and "label" in name.lower():
            return None  # a sentiment
    if hint not in _FLAG_HINTS or (record.text is not None and "label" in name.lower()):
        return None  # beside a text with no answer, a label is a class
    if record.chosen is not None and _ABOUT_ONE_SIDE.search(name):
        return None  # such as the rejected answer's score of 0
    return as_flag(value)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _refers_to(prompt: str, name: str) -> bool:
    """Say whether a prompt points to a field by its name, as "Fix this code" does to `code`."""
    words = words_of(name)
    pointer = r"\b(the|this|these|that|following|given|above|attached)\s+(\w+\s+)?"
    return bool(words and re.search(rf"{pointer}{re.escape(words[-1])}\b", prompt[:2000], re.IGNORECASE))


def _is_missing_text(hint: Hint, name: str, value: Any, record: Record, columns: Mapping[str, str]) -> bool:
    """Say whether a value seems to be context or an answer that the record lacks."""
    if hint is Hint.TOKEN_IDS:
        return True
    if hint in (Hint.FILE, Hint.PROMPT_LENGTH):
        return False
    value = parsed_if_possible(value)
    if isinstance(value, list) and record.targets and len(value) == len((record.text or "").split()) > 1:
        return False  # another annotation of each word, such as its lemma
    is_nested = any(is_message(item) for item in (value if isinstance(value, list) else [value]))
    texts = [
        text
        for text in texts_in(value)
        if not re.fullmatch(r"\S*[/._]\S+", text[:500], re.ASCII) or not text.isascii()
    ]
    if hint in (Hint.ANSWER, Hint.ONE_CHOICE) and isinstance(value, int | float):
        texts = [str(value)]
    trained = _squeezed(" ".join(record.texts()))
    missing = [text for text in texts if _squeezed(text) not in trained]
    if not missing or record.input_ids is not None:
        return False
    whole = _squeezed(" ".join(texts))
    turns = [turn["content"] for turn in record.messages or () if turn["role"] in ("user", "assistant")]
    if turns and all(_squeezed(line) in whole for turn in turns for line in turn.split("\n\n")):
        return is_nested and hint is not Hint.TEXT  # the same example rendered, as in Alpaca's `text`

    size = sum(len(text.encode(errors="replace")) for text in missing)
    is_sentence = size >= _SENTENCE_CHARS and any(" " in text or not text.isascii() for text in missing)
    answer = _squeezed(turns[-1]) if turns else ""
    if is_nested or hint in (Hint.CHOICES, Hint.ONE_CHOICE, Hint.HISTORY, Hint.TOOLS, Hint.REJECTED):
        return True
    prompt = " ".join(record.texts("user")) if turns else ""
    if is_sentence and hint in (Hint.NONE, Hint.REMARK) and _refers_to(prompt, name):
        return True
    if hint is Hint.REMARK:
        return bool(turns) and size >= max(_PASSAGE_CHARS, 2 * len(prompt))
    if hint is Hint.ANSWER:
        return name.lower() != "summary" or is_sentence
    if hint is Hint.REASONING:
        return is_sentence and size > len(answer)
    if hint is Hint.TEXT or name.lower() in ("input", "context", "passage"):
        return True
    if hint is Hint.PROMPT and not turns:
        return True
    if hint not in (Hint.NONE, *_FLAG_HINTS):
        return is_sentence
    if hint is not Hint.NONE or not is_sentence:
        return False
    # The name gives no hint. Ask if the text is long or holds the answer, or if the answer is only a label.
    is_label = columns.get("completion", "").strip().lower() in ("label", "category")
    return (
        size >= _PASSAGE_CHARS
        or (len(answer) > 3 and answer in whole)
        or (is_label and size > 2 * _SENTENCE_CHARS)
    )
