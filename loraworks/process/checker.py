"""The checker process, which reads users' data and compiles their schemas so that the API does not have to.

It never imports torch. It answers one request at a time, and dies if one takes too much CPU time.
"""

import signal
from contextlib import suppress
from pathlib import Path

from loraworks.chat.requests import SCHEMA_CPU_SECONDS, SchemaCheckRequest
from loraworks.data.images.reader import check_images, has_images
from loraworks.data.preview import preview
from loraworks.data.readers.sources import FileSource, find_source
from loraworks.data.records.checks import CHECKED_BYTES, check_data
from loraworks.data.records.inferred_head import with_inferred_head
from loraworks.data.records.reader import record_readers
from loraworks.errors import DataError, InputError
from loraworks.evaluation.files import check_evaluations
from loraworks.hub.modality import may_be_encoder
from loraworks.ipc.checks import (
    CHECK_SECONDS,
    CPU_SECONDS,
    CheckResult,
    DataCheckRequest,
    FirstRowRequest,
    PredictionCheckRequest,
    PreviewRequest,
)
from loraworks.ipc.messages import SpecRequest
from loraworks.ipc.parent import ParentConnection
from loraworks.predictions.input_file import InputFile
from loraworks.predictions.trained_run import TrainedRun
from loraworks.spec import Spec


def _check(request: DataCheckRequest) -> CheckResult:
    """Only the job can tell an encoder, so data that suits the head that one would get passes too."""
    if not may_be_encoder(request.spec.base_model):
        request.spec.check_head_settings()
    try:
        return _check_as(request.spec, request)
    except DataError:
        if inferred := _as_for_an_encoder(request):
            inferred.check_head_settings()
            with suppress(DataError):
                return _check_as(inferred, request)
        raise


def _as_for_an_encoder(request: DataCheckRequest) -> Spec | None:
    spec = request.spec
    if spec.heads or request.is_image_job or not may_be_encoder(spec.base_model):
        return None
    # The first file that is at hand stands for the training data.
    datasets = [*(spec.all_datasets() if request.datasets else ()), *(e.dataset() for e in spec.evaluations)]
    with suppress(InputError):
        for dataset in (each for each in datasets if each and each.id not in request.skipped):
            source = find_source(dataset, request.uploads)
            if isinstance(source, FileSource) and source.size() <= CHECKED_BYTES:
                return with_inferred_head(spec, dataset, request.uploads)
    return None


def _check_as(spec: Spec, request: DataCheckRequest) -> CheckResult:
    uploads, skipped = request.uploads, request.skipped
    # The evaluations come first, because a large dataset would use up all the time.
    if request.evaluations:
        check_evaluations(spec, uploads, without=skipped)
    if request.datasets:
        if request.is_image_job:
            check_images(spec, uploads, CHECK_SECONDS, without=skipped)
        elif request.is_image_job is False or not has_images(spec, uploads, without=skipped):
            check_data(spec, uploads, CHECK_SECONDS, without=skipped)
    return CheckResult()


def _read_first_row(request: SpecRequest) -> CheckResult:
    # The spec is changed here and not by the sender, because the result need not be a valid one.
    spec = request.spec.model_copy(
        update={"eval_dataset_id": None, "eval_dataset_path": None, "filter": None}
    )
    first = next(iter(record_readers(spec, request.uploads)[0]), None)
    return CheckResult(is_preference_pair=bool(first.chosen) if first else None)


def _check_prediction(request: PredictionCheckRequest) -> CheckResult:
    as_it_is = TrainedRun(chat=True, system_prompt=request.spec.system_prompt, heads=[])
    run = TrainedRun.read(Path(request.description)) if request.description else as_it_is
    (dataset,) = request.spec.training_datasets()
    run.check(request.options)
    if dataset.path or dataset.id in request.uploads:
        source = find_source(dataset, request.uploads)
        if isinstance(source, FileSource) and source.size() <= CHECKED_BYTES:
            InputFile(source, run, request.options)
    return CheckResult()


def _preview(request: PreviewRequest) -> CheckResult:
    return CheckResult(preview=preview(request.spec, request.uploads, request.rows, request.has_header))


def _compile(request: SchemaCheckRequest) -> CheckResult:
    signal.setitimer(signal.ITIMER_PROF, SCHEMA_CPU_SECONDS)
    for schema in request.schemas:
        schema.check()
    return CheckResult()


def main() -> None:
    parent = ParentConnection.on_standard_streams()
    while True:
        request = parent.requests.get()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            if isinstance(request, DataCheckRequest):
                parent.send(_check(request))
            elif isinstance(request, FirstRowRequest):
                parent.send(_read_first_row(request))
            elif isinstance(request, PredictionCheckRequest):
                parent.send(_check_prediction(request))
            elif isinstance(request, PreviewRequest):
                parent.send(_preview(request))
            elif isinstance(request, SchemaCheckRequest):
                parent.send(_compile(request))
        except Exception as error:
            parent.send_error(error)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
