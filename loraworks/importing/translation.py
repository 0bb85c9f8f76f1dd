"""The state of one import: the settings that are read, the spec that is built, and the notes on both."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from loraworks.errors import SpecError
from loraworks.importing.schemas import ImportNote, NoteKind
from loraworks.spec import foreign_names
from loraworks.spec.objectives import OBJECTIVES, Rows

Scalar = bool | int | float | str
_OFF: tuple[object, ...] = (False, "", "none", [], {})
_SHOWN_CHARS = 80


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


class Section:
    """A mapping in the other trainer's config. It remembers which of its keys have a note."""

    def __init__(self, values: Mapping[Any, object], notes: list[ImportNote], prefix: str = "") -> None:
        self._values = {str(key): value for key, value in values.items()}
        self._notes, self._prefix = notes, prefix
        self._noted: set[str] = set()
        self._children: list[Section] = []

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def is_null(self, name: str) -> bool:
        return name in self._values and name not in self

    def names(self) -> list[str]:
        return [name for name in self._values if name in self]

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        """Return a value as the type `kind`, or the default if it is missing or blank."""
        if name not in self:
            return default
        try:
            return _adapter(kind).validate_python(self._values[name])
        except ValidationError as error:
            raise self.error(name, f"{error.errors()[0]['msg'].removeprefix('Input ')}.") from None

    def get_list(self, name: str) -> list[str]:
        """Return a list of names, which may be written as one text with commas."""
        value = self.get(name, list[str] | str, [])
        return (
            [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value
        )

    def child(self, name: str) -> "Section":
        """Return a nested mapping, which is empty if it is missing."""
        values = self.get(name, dict[Any, Any])
        return self.adopt(name, values) if values else Section({}, self._notes, f"{self._prefix}{name}.")

    def children(self, name: str) -> list["Section"]:
        """Return the mappings in a list."""
        if entries := self.get(name, list[dict[Any, Any]], []):
            self._noted.add(name)
        return [self.adopt(f"{name}.{index}", entry) for index, entry in enumerate(entries)]

    def adopt(self, name: str, values: Mapping[Any, object]) -> "Section":
        """Return a section whose keys are accounted for together with this one's."""
        self._noted.add(name)
        self._children.append(Section(values, self._notes, f"{self._prefix}{name}."))
        return self._children[-1]

    def error(self, name: str, problem: str) -> SpecError:
        return SpecError(f"{self._prefix}{name} {problem}", self._prefix + name)

    def note(self, kind: NoteKind, name: str, message: str) -> None:
        self._noted.add(name)
        setting = _one_line(self._prefix + name[:_SHOWN_CHARS])
        self._notes.append(ImportNote(kind=kind, setting=setting, message=_one_line(message)))

    def note_if_set(self, kind: NoteKind, names: str, message: str) -> None:
        for name in names.split():
            if name in self:
                self.note(kind, name, message)

    def note_the_rest(self) -> None:
        """Give a note to every key that has none. Values are never quoted, since one may be a secret."""
        for name, value in self._values.items():
            if name not in self._noted:
                kind, message = _verdict(name, value)
                self.note(kind, name, message)
        for child in self._children:
            child.note_the_rest()


def _verdict(name: str, value: object) -> tuple[NoteKind, str]:
    usual, why_not = foreign_names.FIXED.get(name, ()), foreign_names.why_unsupported(name)
    if value is None:
        return "not_needed", "It is blank."
    if reason := foreign_names.why_not_needed(name):
        return "not_needed", reason
    if value in usual:
        return "not_needed", "loraworks always does this."
    if usual:
        return "unsupported", f"loraworks always does what the value {_shown(usual[0])} means."
    if ours := foreign_names.RENAMED.get(name) or foreign_names.CONVERTED.get(name):
        if value not in _OFF:
            return "unsupported", f"It is not translated in this place. The nearest setting is {ours}."
    elif not why_not:
        return "unsupported", "loraworks does not know this setting."
    return ("unsupported", why_not) if why_not and value not in _OFF else ("not_needed", "It is turned off.")


class Translation:
    """Builds a spec from the config in `source`."""

    def __init__(self, values: Mapping[Any, object], devices: int) -> None:
        self.devices = devices
        self.spec: dict[str, Any] = {}
        self.notes: list[ImportNote] = []
        self.source = Section(values, self.notes)
        self.objective = "sft"

    @property
    def has_pairs(self) -> bool:
        return OBJECTIVES[self.objective].rows is Rows.PAIRS

    @property
    def judges_answers(self) -> bool:
        """Whether the data says which answers are better, and is not imitated as it is."""
        return OBJECTIVES[self.objective].rows is not Rows.ANSWERS

    def set(
        self, ours: str, value: object, names: str, section: Section | None = None, why: str = ""
    ) -> None:
        """Set one of our settings, and note that it comes from those of `names` that the config has."""
        section = section or self.source
        self.spec[ours] = value
        given = [name for name in names.split() if name in section]
        origin = "" if given else " (the other trainer's default)"
        for name in given or names.split()[:1]:
            section.note("translated", name, f"{ours}: {_shown(value)}{origin}{why}")

    def set_default(self, ours: str, value: object, name: str) -> None:
        """Write out the other trainer's default, which may not be ours."""
        if ours not in self.spec:
            self.set(ours, value, name)


def _shown(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARS else text[: _SHOWN_CHARS - 3] + "..."


def _one_line(text: str) -> str:
    """Replace line breaks and control characters, so that a note is safe in a comment or a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
