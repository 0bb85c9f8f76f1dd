"""Joining a file's rows with their predictions, and accounting for every row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loraworks.data.readers.rows import Row, RowError
from loraworks.data.records.pictures import with_data_urls
from loraworks.data.records.reader import LISTED_FAULTS
from loraworks.predictions import new_columns, writers
from loraworks.predictions.input_file import InputFile, prompt_of
from loraworks.spec.prediction import OutputFormat

Values = dict[str, Any]


@dataclass(frozen=True)
class Tally:
    """How the rows fared."""

    failed: int
    errors: list[str]  # the first of them
    truncated: int
    unfinished: int
    has_reasoning: bool

    @classmethod
    def of(cls, predictions: Iterable[Values]) -> "Tally":
        counts, errors = Counter[str](), list[str]()
        for values in predictions:
            counts.update(name for name, value in values.items() if value)
            counts["length"] += values.get(new_columns.FINISH_REASON) == "length"
            if new_columns.ERROR in values and len(errors) < LISTED_FAULTS:
                errors.append(values[new_columns.ERROR][:1000])
        failed, truncated = counts[new_columns.ERROR], counts[new_columns.TRUNCATED]
        return cls(failed, errors, truncated, counts["length"], counts[new_columns.REASONING] > 0)


def write_output(
    path: Path,
    output_format: OutputFormat,
    file: InputFile,
    own_columns: Sequence[str],
    names: dict[str, str],
    predictions: Iterable[Values],
) -> int:
    """Write each row with its new columns, under their `names`. Return how many formulas were escaped."""

    def rows() -> Iterator[Values]:
        for row, values in zip(
            file, predictions, strict=False
        ):  # the caller checks that the file is unchanged
            if output_format == "chat":
                yield _conversation(file, row, values)
            else:
                own = {} if isinstance(row.fields, RowError) else row.fields
                yield own | {name: values.get(column) for column, name in names.items()}

    if output_format in ("jsonl", "chat"):
        writers.write_jsonl(path, rows())
        return 0
    separator = file.csv_separator if output_format == "csv" else "\t"
    return writers.write_table(path, [*own_columns, *names.values()], rows(), separator, bom=file.needs_bom)


def _conversation(file: InputFile, row: Row, values: Values) -> Values:
    """Return a row as a training example whose last answer is the model's."""
    if new_columns.ERROR in values:
        return values
    record, completion = file.record(row), values[new_columns.COMPLETION]
    answer = completion[0] if isinstance(completion, list) else {"role": "assistant", "content": completion}
    if reasoning := values[new_columns.REASONING]:
        answer["reasoning_content"] = reasoning
    others = {"tools": record.tools, "chat_template_kwargs": record.chat_template_kwargs}
    return {
        "messages": [*prompt_of(with_data_urls(record)), answer],
        **{name: value for name, value in others.items() if value},
        new_columns.FINISH_REASON: values[new_columns.FINISH_REASON],
    }
