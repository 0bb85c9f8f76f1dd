"""The messages between a parent and its child process. Each travels as one line of JSON.

The parent sends a request first, and may later send `Stop`. The child sends events, of which the last is a
`ResultEvent`, a `StoppedEvent` or an `ErrorEvent`. Messages are never stored, so they have no version.
"""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, field_serializer

from loraworks.errors import LoraworksError, error_from_code
from loraworks.formats.outputs import to_json
from loraworks.ipc.progress import Progress, StopRequest
from loraworks.spec import Spec


class Message(BaseModel):
    """A line names its message's class, so any subclass that the reader has imported can be sent."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    _classes: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        Message._classes[cls.__name__] = cls

    def to_pair(self) -> list[Any]:
        """Return the name of its class, and its fields as JSON values."""
        return [type(self).__name__, self.model_dump(mode="json")]

    @staticmethod
    def from_pair(pair: list[Any]) -> "Message":
        name, fields = pair
        return Message._classes[name].model_validate(fields)

    def to_line(self) -> bytes:
        return to_json(self.to_pair()).encode() + b"\n"

    @staticmethod
    def from_line(line: bytes) -> "Message":
        return Message.from_pair(json.loads(line))


class SpecRequest(Message):
    """The base class of the requests that carry a spec and say where its uploads are."""

    spec: Spec
    uploads: dict[str, tuple[str, str]] = {}  # for each id in the spec, its file and its original name

    @field_serializer("spec")
    def _stored_spec(self, spec: Spec) -> dict[str, Any]:
        return spec.to_stored()


class JobRequest(SpecRequest):
    """Asks a trainer process to run one job."""

    kind: str  # a key of `JOB_KINDS`
    cache: str | None = None  # the folder for the token and image caches, if not the usual one
    output: str = ""  # the folder to write to
    trained: str = ""  # the folder of the finished run that the job starts from
    log: str | None = None  # the file for the output of a process that was started with `Standby`

    # For training.
    resume: bool = True
    may_start_over: bool = False  # set aside the checkpoints of a run that has changed, instead of refusing
    memory_kills: int = 0  # how many earlier attempts were killed for lack of memory
    run_id: str | None = None  # what trackers will know a new run by

    # What one kind takes besides the spec, such as a plan's `device_memory` or a merge's `dtype`.
    options: dict[str, Any] = {}

    @property
    def sweep(self) -> str | None:
        """The id of the sweep that this is a trial of. Its trainer may go on to that sweep's next trial."""
        return self.options.get("sweep")

    @property
    def may_be_pruned(self) -> bool:
        return self.options.get("may_be_pruned", False)


class Standby(Message):
    """Asks a trainer process to import its libraries now, and to wait for a `JobRequest`."""


class Stop(Message):
    request: StopRequest


class ProgressEvent(Message):
    progress: Progress


class LogEvent(Message):
    logger: str
    level: int
    message: str


class ResultEvent(Message):
    result: dict[str, Any]  # what the kind of job returns, as it is stored and shown to the user


class StoppedEvent(Message):
    request: StopRequest


class ErrorEvent(Message):
    """One of our errors, on its way to the parent."""

    code: str
    message: str
    param: str | None
    needed_device_bytes: int | None = None
    machine_at_fault: bool = False

    @classmethod
    def of(cls, error: LoraworksError) -> Self:
        return cls(**{name: getattr(error, name) for name in cls.model_fields})

    def to_error(self) -> LoraworksError:
        error = error_from_code(self.code, self.message, self.param)
        error.needed_device_bytes, error.machine_at_fault = self.needed_device_bytes, self.machine_at_fault
        return error


class ExitEvent(Message):
    """A process has ended. Its parent makes this event, after it has read all the others."""

    status: int  # negative for a signal
    process: str = ""  # which one, where there are several
