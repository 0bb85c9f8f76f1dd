"""A prediction on a whole file, top to bottom. Only one group of rows is in memory at a time."""

import hashlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from loraworks.data import limits
from loraworks.data.readers.sources import Source
from loraworks.devices.allocator import Allocator
from loraworks.devices.kernel_thread import keep_few_kernels
from loraworks.devices.selection import choose_device, process_settings
from loraworks.errors import DataError, DoesNotFitError, SpecError, writing_to
from loraworks.formats import outputs
from loraworks.ipc.progress import ProgressCallback, ProgressReporter
from loraworks.predictions import new_columns, writers
from loraworks.predictions.checkpoints import PredictionCheckpoints
from loraworks.predictions.input_file import InputFile
from loraworks.predictions.models import PredictingModel
from loraworks.predictions.output_file import Tally, write_output
from loraworks.predictions.predictor import Predictor, Values
from loraworks.spec import Spec
from loraworks.spec.prediction import SUFFIXES, PredictionOptions
from loraworks.system.out_of_memory import unless_out_of_memory
from loraworks.system.torchrun import RankInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionReport:
    """The result of a prediction job."""

    file: str  # its name
    rows: int  # in the input, and so in the output
    failed: int  # rows that have an error in place of a prediction
    truncated: int  # rows of which the heads read only the start
    unfinished: int  # answers that reached the limit on new tokens
    resumed_at: int  # how many rows an earlier attempt had done
    read_as: str | None  # the shape of the rows, with the columns that the model read
    new_columns: list[str]
    errors: list[str]  # the first 20
    notes: list[str]


def run_predictions(
    model: PredictingModel,
    source: Source,
    options: PredictionOptions,
    work: Path,
    target: Path | None,
    on_progress: ProgressCallback,
) -> PredictionReport:
    """Predict on every row of `source`, going on from the checkpoints in `work` if it has any.

    The output is `target`, or else a file in `work` that is named after its format.
    """
    progress, run = ProgressReporter(on_progress), model.run
    progress.update(phase="preparing")
    run.check(options)
    output_format = writers.format_for(source.name) if options.format == "auto" else options.format
    target = target or work / f"{outputs.PREDICTIONS}{SUFFIXES[output_format]}"
    digest, file = source.digest(), InputFile(source, run, options, progress.update)
    total, own_columns = _survey(file)
    log.info("%s has %s rows, which are read as %s.", source.name, f"{total:,}", file.read_as)
    if file.lacks_pictures():
        file.stats.note(
            f"{source.name}: its first rows have no pictures, so the model reads only their text. If a "
            "column has pictures, name it in columns.images."
        )

    with writing_to(work):
        made = PredictionCheckpoints(work, _identity(model, digest, options))
        if resumed_at := made.rows:
            log.info("Going on after the %s rows that were predicted before.", f"{made.rows:,}")
        if made.rows < total:
            _predict(model, options, file, made, total, progress)

        progress.update(
            phase="exporting", progress=1.0, current_step=total, total_steps=total, eta_seconds=None
        )
        tally = Tally.of(made)
        if tally.failed == total:
            made.remove()
            raise DataError("\n".join([f"No row of {source.name} could be predicted on:", *tally.errors]))
        wanted = new_columns.new_columns(
            run.head_settings, options, run.generates(options), tally.has_reasoning
        )
        names = {} if output_format == "chat" else new_columns.free_names(wanted, own_columns)
        with outputs.published(target) as partial:
            escaped = write_output(partial, output_format, file, own_columns, names, made)
            if source.digest() != digest:
                raise DataError(f"{source.name} was changed while it was being read. Predict on it again.")
        made.remove()

    notes = [*file.stats.notes, *_notes(tally, names, escaped, model.spec, options)]
    return PredictionReport(
        file=target.name,
        rows=total,
        failed=tally.failed,
        truncated=tally.truncated,
        unfinished=tally.unfinished,
        resumed_at=resumed_at,
        read_as=file.read_as,
        new_columns=list(names.values()),
        errors=tally.errors,
        notes=notes,
    )


def _survey(file: InputFile) -> tuple[int, list[str]]:
    """Read the whole file, so that damage shows before any work. Return its row count and its columns."""
    total, columns = 0, dict[str, None]()
    for row in file:
        total += 1
        columns |= dict.fromkeys(row.fields if isinstance(row.fields, dict) else ())
        if len(columns) > limits.COLUMNS:
            raise DataError(f"{file.source.name} has more than the limit of {limits.COLUMNS:,} columns.")
    return total, list(columns)


def _identity(model: PredictingModel, digest: str, options: PredictionOptions) -> str:
    """Return a hash of all that decides the predictions."""
    described = ascii([digest, options.model_dump_json(exclude={"format"}), model.digest])
    return hashlib.sha256(described.encode()).hexdigest()


def _predict(
    model: PredictingModel,
    options: PredictionOptions,
    file: InputFile,
    made: PredictionCheckpoints,
    total: int,
    progress: ProgressReporter,
) -> None:
    """Load the model, and predict on the rows that no checkpoint has."""
    progress.update(phase="loading", total_steps=total)
    spec, vocabulary = model.spec, model.vocabulary()
    if options.generate and vocabulary.architecture == "encoder":
        raise SpecError("generate needs a model that generates text, and this is an encoder.", "generate")
    device = choose_device(spec, RankInfo())
    keep_few_kernels()
    Allocator().map_large_blocks()  # batches of ever new shapes would fragment the heap

    def work() -> bool:
        loaded = model.load(vocabulary, device)
        loaded.on_batch = progress.update
        groups = Predictor(loaded, model.run, options).groups(file, islice(file, made.rows, None))
        made.save(_with_progress(groups, made.rows, total, progress), total)
        return True

    with process_settings(spec, device):
        if not unless_out_of_memory(work):
            raise DoesNotFitError(
                "The model does not fit in this device's memory. Use a larger one.", "device"
            )


def _with_progress(
    groups: Iterator[list[Values]], first: int, total: int, progress: ProgressReporter
) -> Iterator[list[Values]]:
    started, done = time.monotonic(), first
    progress.update(phase="predicting", progress=done / total, current_step=done)
    for group in groups:
        yield group
        Allocator().trim()
        done += len(group)
        left = (time.monotonic() - started) * (total - done) / (done - first)
        progress.update(progress=done / total, current_step=done, eta_seconds=left)


def _notes(
    tally: Tally,
    names: dict[str, str],
    escaped: int,
    spec: Spec,
    options: PredictionOptions,
) -> Iterator[str]:
    def named(column: str) -> str:
        return f'"{names.get(column, column)}"'

    if tally.failed:
        yield f"{tally.failed:,} row(s) have no prediction. The reason is in {named(new_columns.ERROR)}."
    if tally.truncated:
        yield (
            f"{tally.truncated:,} row(s) are longer than the run's max_seq_length, so the heads read "
            f"only {spec.max_seq_length} tokens. They are marked in {named(new_columns.TRUNCATED)}."
        )
    if tally.unfinished:
        yield (
            f"{tally.unfinished:,} answer(s) were cut short by max_new_tokens, {options.max_new_tokens}, "
            f"or by the model's context. They have length in {named(new_columns.FINISH_REASON)}."
        )
    for column, name in names.items():
        if name != column:
            yield f'The file has a column "{column}" already, so the new one is "{name}".'
    if escaped:
        yield (
            f"{escaped:,} cell(s) got an apostrophe in front, so that a spreadsheet does not run them as "
            "formulas. JSONL keeps every text as it is."
        )
