"""Refusing a spec, before it is stored, for the faults that show without loading its model."""

import json
from pathlib import Path

from app import checkers
from app.context import Context
from app.graders.checks import check_graders
from app.store import inputs
from app.store.scratch import scratch_folder
from app.store.tables import DatasetRow
from loraworks.data.records.checks import CHECKED_BYTES
from loraworks.errors import TooLargeError
from loraworks.hub.modality import is_diffusion_offline, refuse_image_settings, refuse_text_settings
from loraworks.hub.pinning import check_base_offline
from loraworks.hub.teacher import teacher_as_base
from loraworks.ipc.checks import DataCheckRequest
from loraworks.ipc.job_kinds import PREDICT_BASE, TRAIN, JobKind
from loraworks.spec import Spec
from loraworks.spec.paths import check_model_name
from loraworks.system.sizes import KIB, format_size

MAX_SPEC_BYTES = 256 * KIB
_MAX_FETCHED_BYTES = 4 * CHECKED_BYTES


def check(context: Context, spec: Spec, kind: JobKind = TRAIN, *, stored: Spec | None = None) -> None:
    """Raise the first fault in a spec or in the start of its data. The job reads the rest.

    `stored` is the spec of the project that this one changes or follows up on.
    """
    _check_size(spec, stored)
    spec, trains = context.confined(spec, kind), not kind.is_follow_up
    is_image_job = is_diffusion_offline(spec.base_model)
    if Path(spec.base_model).is_absolute() and not is_image_job:
        check_model_name(spec.base_model)
    if trains:
        check_base_offline(spec)
    if trains and spec.teacher_model:
        with teacher_as_base(spec) as teacher:
            if Path(teacher.base_model).is_absolute():
                check_model_name(teacher.base_model)
            check_base_offline(teacher)
    if is_image_job is not None:
        (refuse_text_settings if is_image_job else refuse_image_settings)(spec)
    with context.database.read() as session:
        uploads = inputs.uploads_of(session, spec, kind, context.caller.owner_filter)
        if trains:
            inputs.initial_project(session, spec, context.caller.owner_filter)
    check_graders(context, inputs.graders_of(spec, kind))
    if kind is PREDICT_BASE or not (trains or kind.reads_evaluations):  # its rows need no answers
        return
    checked = small_enough_to_check(uploads)
    with scratch_folder(context.settings.home) as scratch:
        request = DataCheckRequest(
            spec=spec,
            uploads=inputs.fetch_uploads(context.storage, checked, scratch),
            skipped=frozenset(upload.id for upload in uploads if upload not in checked),
            datasets=trains,
            evaluations=kind.reads_evaluations,
            is_image_job=is_image_job,
        )
        checkers.ask(context, request)


def small_enough_to_check(uploads: list[DatasetRow]) -> list[DatasetRow]:
    """Choose the uploads that a request may wait for while they are fetched, the smallest first."""
    chosen, total = [], 0
    for upload in sorted(uploads, key=lambda upload: upload.size_bytes):
        total += upload.size_bytes
        if upload.size_bytes <= CHECKED_BYTES and total <= _MAX_FETCHED_BYTES:
            chosen.append(upload)
    return chosen


def _sizes(spec: Spec) -> dict[str, int]:
    return {
        name: len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        for name, value in spec.to_stored().items()
    }


def _check_size(spec: Spec, stored: Spec | None) -> None:
    sizes = _sizes(spec)
    # The first release had no limit. Its larger projects stay usable, so only their changes are counted.
    if stored and sum(_sizes(stored).values()) > MAX_SPEC_BYTES:
        sizes = {name: size for name, size in sizes.items() if getattr(spec, name) != getattr(stored, name)}
    if (total := sum(sizes.values())) > MAX_SPEC_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise TooLargeError(
            f"The spec has {format_size(total)} of settings, and the limit is {format_size(MAX_SPEC_BYTES)}. "
            f"Shorten {largest}, which has {format_size(sizes[largest])}.",
            largest,
        )
