"""Writing the other trainer's datasets into the spec."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from loraworks.importing.translation import Section, Translation
from loraworks.spec.message_keys import CONTENT_KEYS, ROLE_KEYS

_FILE = re.compile(r".*\.(jsonl?|csv|tsv|txt|parquet|gz|zip)", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass
class DatasetEntry:
    """One entry of the spec's `datasets`, under construction."""

    section: Section
    location: dict[str, str | float] = field(default_factory=dict)  # path or name, config, split and weight
    columns: dict[str, str] = field(default_factory=dict)

    def locate(self, value: str, name: str) -> None:
        """Take a value that may be either a path or a dataset's name on the hub."""
        is_on_hub = _HUB_ID.fullmatch(value) and not _FILE.fullmatch(value)
        self.set_location("name" if is_on_hub else "path", value, name)

    def set_location(self, key: str, value: str, name: str) -> None:
        self.location[key] = value
        self.section.note("translated", name, f"The dataset's {key} is {value[:200]}.")

    def copy_hub_options(self, names: Mapping[str, str]) -> None:
        """Copy the configuration, split and revision. `names` gives the other trainer's name for each."""
        for key, name in names.items():
            value = self.section.get(name, str)
            if value and (key, value) == ("split", "train"):
                self.section.note("not_needed", name, "It is the default.")
            elif value and key == "split" and not re.fullmatch(r"[\w.-]+", value):
                self.location[key] = re.split(r"[^\w.-]", value)[0]
                self.section.note("unsupported", name, "A split cannot be sliced, so all of it is used.")
            elif value:
                self.set_location(key, value, name)

    def copy_columns(self, names: Mapping[str, str], section: Section | None = None) -> None:
        """Copy column names. `names` gives our name for each of the other trainer's settings."""
        section = section or self.section
        for name, part in names.items():
            if column := section.get(name, str):
                self.columns[part] = column
                section.note("translated", name, f"columns.{part}: {column[:80]}")


def readable_keys(job: Translation) -> dict[str, Sequence[str]]:
    """Return the keys under which a message's role and its content are found."""
    # A preference pair's answer may be a lone message, which is told from other objects by its role's key.
    return {"role": ("role", "from") if job.has_pairs else ROLE_KEYS, "content": CONTENT_KEYS}


def check_message_key(section: Section, name: str, usual: Sequence[str]) -> None:
    """Note whether a key that holds a message's role or content is one that loraworks reads."""
    if section.get(name, str) in usual:
        section.note("not_needed", name, "This key is recognised without a setting.")
    else:
        section.note_if_set("unsupported", name, f"Rename this key in the data to {usual[0]}.")


def add_role(job: Translation, theirs: str, ours: str, section: Section, name: str) -> None:
    if job.spec.setdefault("roles", {}).setdefault(theirs, ours) != ours:
        raise section.error(name, f'gives "{theirs[:40]}" another role than an earlier dataset does.')
    section.note("translated", name, f"roles.{theirs[:40]}: {ours}")


def set_datasets(
    job: Translation, training: Sequence[DatasetEntry], held_out: Sequence[DatasetEntry]
) -> None:
    evaluated = next((entry for entry in held_out if entry.location.keys() == {"path"}), None)
    for entry in held_out:
        if entry is not evaluated:
            entry.section.note("unsupported", "path", "The held-out data must be one local file or folder.")

    first = training[0] if training else None
    # The top-level `columns` applies to the held-out file too.
    if first and len(training) == 1 and (not evaluated or evaluated.columns == first.columns):
        job.spec |= {f"dataset_{key}": value for key, value in first.location.items() if key != "weight"}
        columns = first.columns
    else:
        columns = evaluated.columns if evaluated else {}
        entries = [e.location | ({"columns": e.columns} if e.columns or columns else {}) for e in training]
        job.spec |= {"datasets": entries} if entries else {}
    if columns:
        job.spec["columns"] = columns
    if evaluated:
        job.spec["eval_dataset_path"] = evaluated.location["path"]
