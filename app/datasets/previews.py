"""Showing the first rows of an upload. A checker process reads them."""

from app import checkers
from app.context import Context
from app.datasets.logic import find
from app.store import inputs
from app.store.scratch import scratch_folder
from loraworks.errors import TooLargeError
from loraworks.formats.preview import Preview
from loraworks.ipc.checks import CPU_SECONDS, PreviewRequest
from loraworks.spec import ImageSpec
from loraworks.system.sizes import MIB, format_size

_MAX_FETCHED_BYTES = 256 * MIB  # from S3. A storage folder's files are read in place, at any size.
_STILL_USABLE = "A project can still train on it."


def preview(context: Context, dataset_id: str, rows: int, has_header: bool, encoding: str | None) -> Preview:
    with context.database.read() as session:
        upload = find(context, session, dataset_id)
    spec = ImageSpec.parse({"dataset_id": upload.id, "encoding": encoding})
    if not context.storage.folder and upload.size_bytes > _MAX_FETCHED_BYTES:
        limit = format_size(_MAX_FETCHED_BYTES)
        raise TooLargeError(f"{upload.filename} is over the limit of {limit} for a preview. {_STILL_USABLE}")
    with scratch_folder(context.settings.home) as scratch:
        uploads = inputs.fetch_uploads(context.storage, [upload], scratch)
        result = checkers.ask(
            context, PreviewRequest(spec=spec, uploads=uploads, rows=rows, has_header=has_header)
        )
    if not result.preview:
        raise TooLargeError(
            f"The first rows of {upload.filename} could not be read in {CPU_SECONDS} seconds. {_STILL_USABLE}"
        )
    return result.preview
