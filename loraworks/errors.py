"""The one error family. An error's class gives its code and its HTTP status."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class LoraworksError(Exception):
    """A fault whose message names the cause and the fix. `param` is the setting concerned, if any."""

    code = "internal_error"
    status = 500
    # A worker reads these two, to decide whether the job would do better on another device or machine.
    needed_device_bytes: int | None = None
    machine_at_fault = False

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InputError(LoraworksError):
    """The caller can fix it by changing what they sent."""

    code = "invalid_request"
    status = 422


class SpecError(InputError):
    code = "invalid_spec"


class DataError(InputError):
    code = "invalid_data"


class ModelError(InputError):
    code = "invalid_model"


class DoesNotFitError(InputError):
    code = "does_not_fit"


class TooLargeError(InputError):
    code = "too_large"
    status = 413


class UnauthorizedError(InputError):
    code = "invalid_api_key"
    status = 401


class ForbiddenError(InputError):
    code = "forbidden"
    status = 403


class NotFoundError(InputError):
    code = "not_found"
    status = 404


class ConflictError(InputError):
    code = "conflict"
    status = 409


class BusyError(InputError):
    code = "busy"
    status = 429


class QuotaError(InputError):
    code = "quota_exceeded"
    status = 429


class TrainingError(LoraworksError):
    code = "training_failed"


class GraderError(LoraworksError):
    """A grader has failed on too many answers for the job to go on, or its judge cannot be reached."""

    code = "grader_failed"


class CrashError(LoraworksError):
    code = "crashed"


class StorageError(LoraworksError):
    code = "storage_error"
    status = 507


class UnavailableError(StorageError):
    """A server that the service needs is away. Trying again later may work."""

    code = "unavailable"
    status = 503


class HubUnavailableError(LoraworksError):
    """The model hub is busy or down. A service puts the job back in the queue, and tries it again later."""

    code = "hub_unavailable"
    status = 503


def error_from_code(code: str, message: str, param: str | None = None) -> LoraworksError:
    """Rebuild an error that crossed a pipe or an HTTP response."""
    classes: list[type[LoraworksError]] = [LoraworksError]
    for cls in classes:
        if cls.code == code:
            return cls(message, param)
        classes += cls.__subclasses__()
    return LoraworksError(message, param)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def first_line(error: BaseException) -> str:
    """Enough of another library's error to quote inside ours."""
    lines = str(error).strip().splitlines()
    return (lines[0][:300] if lines else type(error).__name__).rstrip(". ")


def encodable(text: str) -> str:
    """Replace each lone surrogate with `?`. JSON's escapes can make one, and UTF-8 cannot encode it."""
    return text.encode(errors="replace").decode()


def how_to_install(extra: str) -> str:
    return f'Run pip install ".[{extra}]" in the clone of loraworks'


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a full or read-only disk into our error."""
    try:
        yield
    except LoraworksError:
        raise
    except Exception as error:
        number = getattr(error, "errno", None)
        # safetensors and tokenizers write from Rust, and give the errno only in their message.
        if number in _NO_ROOM or any(f"(os error {n})" in str(error) for n in _NO_ROOM):
            raise StorageError(
                f"The disk is full: there is no room to write to {folder}. Free some space and start "
                "again; a job goes on from its last checkpoint."
            ) from None
        if number in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise StorageError(
                f"Cannot write to {folder}: {first_line(error)}. Use a writable folder."
            ) from None
        raise
