"""Reading an evaluation's file. This module imports no torch, so that the API can refuse a bad file."""

import string
from collections.abc import Container
from contextlib import suppress
from itertools import islice

from loraworks.data.readers.rows import RowError
from loraworks.data.readers.sources import FileSource, Uploads, find_source
from loraworks.data.records.checks import CHECKED_BYTES
from loraworks.data.records.reader import RecordReader
from loraworks.data.records.record import Record
from loraworks.data.records.values import as_json, as_text
from loraworks.data.rendering.reasoning import split_think_tags
from loraworks.errors import DataError, SpecError
from loraworks.evaluation.answer_pattern import extract_answers
from loraworks.grading.rows import check_rows
from loraworks.spec import Columns, Evaluation, Spec
from loraworks.spec.data import PROMPT_COLUMNS

MAX_CHOICES = 1000
_CHECKED_ROWS = 1000


def settings_for(spec: Spec, evaluation: Evaluation) -> Spec:
    """Return the job's settings, changed to suit this evaluation's file."""
    head = spec.head_of(evaluation)
    changes = {"heads": [head] if head else [], "next_token_weight": "auto", "skip_invalid_rows": False}
    # The file has answers to compare with, whatever the run learnt from.
    changes |= {
        "objective": "sft",
        "columns": spec.columns and spec.columns.model_copy(update={"label": None}),
    }
    if evaluation.kind == "grader":  # its rows are read as GRPO's are
        columns = spec.columns and Columns(**spec.columns.model_dump(include=PROMPT_COLUMNS))
        changes |= {"objective": "grpo", "grader": spec.grader_of(evaluation)[1], "columns": columns}
    elif evaluation.kind != "perplexity":
        changes["train_on"] = spec.train_on if head else "last_assistant"
    return spec.model_copy(update=changes)


def reader_for(spec: Spec, evaluation: Evaluation, uploads: Uploads) -> RecordReader:
    dataset = evaluation.dataset()
    assert dataset
    extra = evaluation.choices_column if evaluation.kind == "multiple_choice" else None
    source = find_source(dataset, uploads)
    settings, labels = settings_for(spec, evaluation), [head.column for head in spec.heads]
    return RecordReader(
        source, dataset, settings, held_out=True, extra=extra, harmless=labels, any_label=True
    )


def refuse_encoder(spec: Spec, evaluation: Evaluation, architecture: str) -> None:
    if architecture == "encoder":
        raise SpecError(
            f"The evaluation {evaluation.title} needs a model that generates text, but {spec.base_model} is "
            "an encoder. Use the kind classification.",
            "evaluations",
        )


def check_record(spec: Spec, evaluation: Evaluation, record: Record) -> None:
    if record.item is not None:
        param, grader = spec.grader_of(evaluation)
        check_rows(grader, [(record.place, record.item)], param)
        return
    if record.chosen is not None:
        raise DataError(
            f"{record.place} is a preference pair. To evaluate on it, set columns.completion=chosen."
        )
    if evaluation.kind != "perplexity" and not spec.head_of(evaluation):
        if not record.messages or record.messages[-1]["role"] != "assistant":
            raise DataError(
                f"{record.place} does not end in an answer, which the evaluation {evaluation.title} needs. "
                "Set its columns.prompt and columns.completion."
            )
        if evaluation.kind == "multiple_choice":
            choices_of(evaluation, record)


def answer_of(record: Record, with_reasoning: bool = False) -> str:
    """Return a row's last answer, by default without any reasoning that it has in <think> tags."""
    content: str = (record.messages or [])[-1]["content"]
    return (content if with_reasoning else split_think_tags(content)[1]).strip()


def reads_reasoning(evaluation: Evaluation) -> bool:
    """Return whether `answer_pattern` looks for a <think> tag, and so needs more than the answer."""
    return "think>" in (evaluation.answer_pattern or "")


def expected_answers(evaluation: Evaluation, records: list[Record]) -> list[str]:
    """Return the answers to compare with. A file may have whole answers, or only the extracted parts."""
    answers = [answer_of(record, reads_reasoning(evaluation)) for record in records]
    return [part or whole for part, whole in zip(extract_answers(evaluation, answers), answers, strict=True)]


def choices_of(evaluation: Evaluation, record: Record) -> tuple[list[str], int]:
    """Return a row's choices and the index of the right one.

    The answer may be a choice's text, its letter or its index. Text is tried first, because the choices
    may themselves be letters or numbers.
    """
    choices: list[str] = []
    with suppress(RowError):
        cell = as_json(record.extra, "")
        cell = cell.get("text") if isinstance(cell, dict) else cell  # as ARC has them
        choices = [as_text(choice, "").strip() for choice in cell] if isinstance(cell, list) else []
    if not 2 <= len(choices) <= MAX_CHOICES or not all(choices):
        raise DataError(
            f'{record.place}: "{evaluation.choices_column}" should be a list of 2 to {MAX_CHOICES:,} '
            "answers. If they are in another column, set choices_column."
        )
    answer = answer_of(record)
    for names in (choices, list(string.ascii_uppercase[: len(choices)]), list(map(str, range(len(choices))))):
        if answer in names:
            return choices, names.index(answer)
    raise DataError(
        f'{record.place}: the answer "{answer[:60]}" is not one of the choices. Give the text of a choice, '
        "its letter, or its index from 0."
    )


def check_evaluations(spec: Spec, uploads: Uploads, without: Container[str | None] = ()) -> None:
    """Check the first rows of each evaluation's file, except for the uploads whose ids are in `without`."""
    for evaluation in spec.evaluations:
        if evaluation.kind != "harness" and evaluation.id not in without:
            reader = reader_for(spec, evaluation, uploads)
            if isinstance(reader.source, FileSource) and reader.source.size() <= CHECKED_BYTES:
                records = list(islice(reader, min(_CHECKED_ROWS, evaluation.max_examples or _CHECKED_ROWS)))
                for record in records:
                    check_record(spec, evaluation, record)
                (reader.raise_faults if reader.stats.rows else reader.finish)()
                if evaluation.answer_pattern:
                    expected_answers(evaluation, records)
