"""The messages to and from a checker process, which reads the start of a spec's data for the API."""

from loraworks.formats.preview import Preview
from loraworks.ipc.messages import Message, SpecRequest
from loraworks.spec import ImageSpec
from loraworks.spec.prediction import PredictionOptions

CHECK_SECONDS = 3  # after this long, a check stops reading rows and reports what it has found
CPU_SECONDS = 5  # after this much CPU time on one request, the kernel ends the checker


class DataCheckRequest(SpecRequest):
    """Asks for the first faults in a spec's files. The reply is a `CheckResult` or an `ErrorEvent`."""

    skipped: frozenset[str]  # the ids of uploads that are too large to check
    datasets: bool
    evaluations: bool
    is_image_job: bool | None  # None if only the hub could tell


class FirstRowRequest(SpecRequest):
    """Asks whether the first training row is a preference pair."""


class PredictionCheckRequest(SpecRequest):
    """Asks whether a run can predict on the spec's dataset. An upload that is not given is not read."""

    description: str | None  # the run's loraworks.json, or None if the spec's base model predicts
    options: PredictionOptions


class PreviewRequest(Message):
    """Asks for the first rows of an upload."""

    spec: ImageSpec  # it names the upload, and its encoding
    uploads: dict[str, tuple[str, str]]
    rows: int
    has_header: bool


class CheckResult(Message):
    is_finished: bool = True  # false if the checker ran out of time or died
    is_preference_pair: bool | None = None
    preview: Preview | None = None
