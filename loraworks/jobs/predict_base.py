"""The job in which a base model answers every row of a file."""

from typing import Any

from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import ProgressCallback
from loraworks.jobs.predict import predict_with
from loraworks.predictions.models import base_model


def run(request: JobRequest, on_progress: ProgressCallback) -> dict[str, Any]:
    return predict_with(base_model(request.spec), request, on_progress)
