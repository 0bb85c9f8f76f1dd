"""The job that predicts on every row of a file."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from loraworks.data.readers.sources import find_source
from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import ProgressCallback
from loraworks.predictions.models import PredictingModel, result_of_run
from loraworks.predictions.run import run_predictions
from loraworks.spec.prediction import PredictionOptions


def run(request: JobRequest, on_progress: ProgressCallback) -> dict[str, Any]:
    return predict_with(result_of_run(Path(request.trained), request.spec.device), request, on_progress)


def predict_with(
    model: PredictingModel, request: JobRequest, on_progress: ProgressCallback
) -> dict[str, Any]:
    source = find_source(request.spec.training_datasets()[0], request.uploads)
    options = PredictionOptions.parse(request.options)
    return asdict(run_predictions(model, source, options, Path(request.output), None, on_progress))
