"""The job that reports what a spec's data would train, without loading any weights."""

from typing import Any

from loraworks.hub.modality import is_diffusion, refuse_image_settings
from loraworks.hub.references import check_revision
from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import ProgressCallback


def run(request: JobRequest, on_progress: ProgressCallback) -> dict[str, Any]:
    spec = request.spec
    check_revision(spec)
    # Each branch imports its own libraries: images need no tokenizer, and text needs no diffusion code.
    if is_diffusion(spec.base_reference):
        from loraworks.tasks.diffusion.settings import image_data_report, read_images

        return image_data_report(*read_images(spec, request.uploads, to_train=False))
    from loraworks.data.prepare import prepare
    from loraworks.data.report import data_report
    from loraworks.hub.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(spec.base_reference)
    refuse_image_settings(spec)
    return data_report(prepare(spec, vocabulary, request.uploads))
