"""Checks of a job's data that need no model, so that the API can refuse a bad job at once."""

import time
from collections.abc import Container, Sequence

from loraworks.data.readers.sources import FileSource, Uploads
from loraworks.data.records.feedback import has_feedback, refuse_equal_labels
from loraworks.data.records.labels import NamedStats, resolve_heads
from loraworks.data.records.reader import record_readers
from loraworks.errors import DataError
from loraworks.spec import DataSpec
from loraworks.spec.objectives import OBJECTIVES, Rows, objectives_for

CHECKED_BYTES = 64 * 2**20


def check_data(spec: DataSpec, uploads: Uploads, seconds: float, without: Container[str | None] = ()) -> None:
    """Read the spec's files, except the uploads in `without`, for some seconds. Raise the faults found."""
    deadline = time.monotonic() + seconds
    readers, whole = record_readers(spec, uploads, without), []
    for reader in readers:
        # An archive is unpacked whole before its first row, so a large file is left to the job.
        if isinstance(reader.source, FileSource) and reader.source.size() <= CHECKED_BYTES:
            if reader.read_until(deadline):
                reader.finish()
                whole.append((reader.source.name, vars(reader.stats)))
            reader.raise_faults()
    objective = resolve_objective(spec, [(reader.source.name, vars(reader.stats)) for reader in readers])
    if len(whole) == len(list(spec.all_datasets())):
        count = len(spec.training_datasets())
        resolve_heads(spec.heads, whole[:count], whole[count:])
        if OBJECTIVES[objective].rows is Rows.LABELLED:
            refuse_equal_labels(whole[:count])


def resolve_objective(spec: DataSpec, datasets: Sequence[NamedStats]) -> str:
    """Return the objective that `auto` stands for, or refuse one that cannot learn from these rows."""
    if spec.reads_prompts():  # every row has been read as one
        return spec.requested_objective()
    found = _kinds_of_row(spec, datasets)
    likely = Rows.LABELLED if spec.asks_for_labels() else next(iter(found), Rows.ANSWERS)
    if (objective := spec.requested_objective()) == "auto":
        objective = objectives_for(likely)[0]
    wanted = OBJECTIVES[objective].rows
    for rows, (name, stats) in found.items():
        if rows is not wanted:
            advice = f"Set objective to {' or '.join(objectives_for(rows))}"
            if wanted is Rows.ANSWERS and stats["supervised_setting"]:
                advice += f", or set {stats['supervised_setting']} to learn the chosen answers alone"
            elif wanted is Rows.PAIRS:
                advice += ", or name the answers in columns.chosen and columns.rejected"
            raise DataError(
                f"objective={objective} learns from {wanted.value}, but {name} has {rows.value}. {advice}.",
                "objective",
            )
    return objective


def _kinds_of_row(spec: DataSpec, datasets: Sequence[NamedStats]) -> dict[Rows, NamedStats]:
    """Return each kind of row that has been read, with the first dataset that has it."""
    _refuse_mixed_pairs(spec, datasets)
    others = Rows.LABELLED if has_feedback(spec, datasets) else Rows.ANSWERS
    marks = {Rows.PAIRS: "supervised_setting", others: "has_other_rows"}
    return {rows: each for rows, mark in marks.items() for each in reversed(datasets) if each[1][mark]}


def _refuse_mixed_pairs(spec: DataSpec, datasets: Sequence[NamedStats]) -> None:
    """Preference pairs have their own loss, so they go with no other rows."""
    pairs = [(name, stats["supervised_setting"]) for name, stats in datasets if stats["supervised_setting"]]
    others = [name for name, stats in datasets if stats["has_other_rows"]]
    if pairs and (others or spec.heads):
        (name, setting), other = pairs[0], f"the other rows of {others[0]}" if others else "heads"
        advice = f"Train one after the other, or set {setting} to learn the chosen answers alone."
        if setting.startswith("columns") and name in others:
            advice = "Put them in a file of their own, and train one file after the other."
        elif setting.startswith("columns") and len(datasets) > 1:
            advice += " Set it in that dataset's own entry of datasets."
        raise DataError(
            f"The preference pairs of {name} cannot be trained together with {other}. {advice}", "columns"
        )
