"""What the routes that predict on a file take and answer with."""

from typing import Self

from pydantic import model_validator

from app.jobs.schemas import JobStatus
from loraworks.spec.fields import FieldError, Name
from loraworks.spec.prediction import BaseModelSettings, PredictionOptions


class PredictionJobRequest(PredictionOptions):
    dataset_id: Name | None = None
    """The upload to predict on."""
    dataset_path: Name | None = None
    """A file or folder inside the server's data roots, in place of an upload."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.dataset_id is None) == (self.dataset_path is None):
            raise FieldError("dataset_id", "or dataset_path must name the file to predict on. Set one.")
        return self


class BasePredictionRequest(PredictionJobRequest, BaseModelSettings):
    """A model on the hub or in the server's data roots, and the file that it is to answer."""


class BasePrediction(JobStatus):
    base_model: str
