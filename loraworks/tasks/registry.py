"""Choosing the task that a spec asks for: a language model or Stable Diffusion."""

from typing import Any

import torch

from loraworks.data.pinning import pin_datasets
from loraworks.data.readers.sources import Uploads
from loraworks.formats.checkpoint import RunIdentity
from loraworks.formats.provenance import Origin
from loraworks.hub.fingerprint import current_version
from loraworks.hub.modality import is_diffusion, require_diffusers
from loraworks.hub.pinning import pin_base
from loraworks.hub.references import check_revision
from loraworks.hub.teacher import pin_teacher, teacher_as_base
from loraworks.models.bitsandbytes_import import import_bitsandbytes
from loraworks.planning.estimate import Workload
from loraworks.spec import Spec
from loraworks.tasks.builder import TaskBuilder
from loraworks.tasks.text.builder import TextTaskBuilder
from loraworks.tasks.text.workload import text_workload


def task_builder(spec: Spec, uploads: Uploads, resumed: RunIdentity | None = None) -> TaskBuilder:
    """Pin the job's hub inputs to commits, and prepare it. A resumed run keeps its earlier commits."""
    earlier = resumed.origin if resumed else None
    spec = pin_base(spec, earlier.base_model if earlier else None)
    base = current_version(spec.base_reference)
    if is_diffusion(spec.base_reference):
        builder = _diffusion_builder(spec, uploads, to_train=True)
        builder.origin = Origin(base_model=base, hub_datasets=[])
        return builder
    spec, datasets = pin_datasets(spec, uploads, earlier.hub_datasets if earlier else [])
    spec, teacher = pin_teacher(spec, earlier.teacher_model if earlier else None)
    origin = Origin(base_model=base, hub_datasets=datasets, teacher_model=teacher)
    if resumed and resumed.auto_settings is None:  # the first release began it
        spec = spec.model_copy(update={"defaults_version": 1})
    return TextTaskBuilder(spec, uploads, origin, resumed)


def task_workload(spec: Spec, uploads: Uploads, dtype: torch.dtype) -> Workload:
    """Describe the job for an estimate, which must work without the model's weights."""
    check_revision(spec)
    if spec.teacher_model:
        with teacher_as_base(spec) as teacher:
            check_revision(teacher)
    if is_diffusion(spec.base_reference):
        return _diffusion_builder(spec, uploads, to_train=False).workload(dtype)
    return text_workload(spec, uploads, dtype)


def _diffusion_builder(spec: Spec, uploads: Uploads, *, to_train: bool) -> Any:
    """Return a `DiffusionTaskBuilder`. It is imported only here, since diffusers is optional."""
    require_diffusers()
    import_bitsandbytes()  # before diffusers does
    from loraworks.tasks.diffusion.builder import DiffusionTaskBuilder

    return DiffusionTaskBuilder(spec, uploads, to_train=to_train)
