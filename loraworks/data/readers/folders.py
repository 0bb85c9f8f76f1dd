"""Choosing which files of a folder or an archive are data."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import PurePosixPath

from loraworks.data import limits
from loraworks.data.readers.json_files import NOT_AN_OBJECT
from loraworks.data.readers.plain_text import read_text
from loraworks.data.readers.rows import ReadOptions, Row, RowStats
from loraworks.data.readers.text_formats import TEXT_READERS
from loraworks.errors import DataError

_TEXT_SUFFIXES = {suffix for suffix, reader in TEXT_READERS.items() if reader is read_text}
_SUFFIXES = {*TEXT_READERS, ".xlsx", ".parquet", ".gz", ".zip"}
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|requirements([-_.](dev|test|docs|lock))?\.txt", re.IGNORECASE
)
# Beside a table or a JSON file, files with these names describe it. Among other texts, they may be data.
_DESCRIBES_DATA = re.compile(
    r"(readme|licen[cs]e|requirements).*|"
    r"(.*[_. -])?(notes?|todo|changelog|changes|citation|copying|notice|authors|"
    r"contributing|card|datasheet|description|about|info|manifest|meta|metadata|config|package|schema|stats|"
    r"statistics|summary|labels|classes|categories|checksums?|(md5|sha\d*)sums?|version|constraints)",
    re.IGNORECASE,
)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.IGNORECASE)


def check_file_count(container: str, files: int) -> None:
    if files > limits.FILES:
        raise DataError(
            f"{container} holds more than the limit of {limits.FILES:,} files. Join them into fewer."
        )


def choose_files(container: str, names: Sequence[str], stats: RowStats) -> list[str]:
    """Return the data files among those of a folder or an archive, sorted by name."""
    pictures = {name for name in names if name.lower().endswith(limits.PICTURE_SUFFIXES)}
    check_file_count(container, len(names) - len(pictures))
    if len(pictures) > limits.PICTURE_FILES:
        raise DataError(
            f"{container} holds more than the limit of {limits.PICTURE_FILES:,} pictures. Split it into "
            "several datasets, or put the pictures into Parquet files."
        )
    visible = [
        name
        for name in sorted(names)
        if not any(part.startswith((".", "__MACOSX", "~$")) for part in PurePosixPath(name).parts)
    ]
    chosen = [
        name
        for name in visible
        if _suffix(name) in _SUFFIXES and not _NEVER_DATA.fullmatch(PurePosixPath(name).name)
    ]
    if not chosen:
        raise DataError(f"{container} holds no data file. Names must end in {', '.join(sorted(_SUFFIXES))}.")
    if any(_suffix(name) not in _TEXT_SUFFIXES and not _describes_data(name) for name in chosen):
        chosen = [name for name in chosen if not (_suffix(name) in _TEXT_SUFFIXES and _describes_data(name))]
        if texts := [name for name in chosen if _suffix(name) in _TEXT_SUFFIXES]:
            stats.note(
                f"{container}: {len(texts)} text file(s) are trained on together with its other data: "
                f"{', '.join(texts[:5])}. Move any that are only notes out of it."
            )
    stats.picture_files = len(pictures.intersection(visible))
    if skipped := sorted({*visible} - {*chosen} - pictures):
        stats.note(
            f"{container}: {len(skipped)} file(s) are not data, and were not read: {', '.join(skipped[:5])}."
        )
    if len(chosen) > 1 and (held_out := [name for name in chosen if _HELD_OUT_NAME.search(name)]):
        stats.note(
            f"{container}: {held_out[0]} is read with the rest. If it is meant to be held out, move it out "
            "and name it in eval_dataset_path."
        )
    return chosen


def possible_metadata(chosen: Sequence[str]) -> set[str]:
    """Return the JSON files that may only describe the others, such as a manifest or a list of labels."""
    json_files = {name for name in chosen if _suffix(name) == ".json"}
    if len(json_files) < len(chosen):
        return json_files
    named = set(filter(_describes_data, json_files))
    return named if named < json_files else set()


def unless_metadata(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Yield a JSON file's rows, unless it is one object of no known shape or a list of plain values."""
    first = list(islice(rows, 2))
    fields = [row.fields for row in first]
    is_one_object = len(first) == 1 and isinstance(fields[0], dict) and not options.is_header(list(fields[0]))
    is_plain_list = first and all(str(each) == f"it {NOT_AN_OBJECT}" for each in fields)
    if is_one_object or is_plain_list:
        options.stats.note(f"{first[0].file} holds no training examples, and was not read.")
    else:
        yield from chain(first, rows)


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _describes_data(name: str) -> bool:
    is_document = _suffix(name) in _TEXT_SUFFIXES or _suffix(name) == ".json"
    return is_document and bool(_DESCRIBES_DATA.fullmatch(PurePosixPath(name).stem))
