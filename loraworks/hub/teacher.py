"""A distillation job's teacher, which is found, checked and pinned by the code that does so for a base."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from loraworks.errors import LoraworksError
from loraworks.formats.provenance import BaseModelVersion
from loraworks.hub.fingerprint import current_version
from loraworks.hub.pinning import pin_base
from loraworks.spec import Spec


@contextmanager
def teacher_as_base(spec: Spec) -> Iterator[Spec]:
    """Yield a spec whose base is the teacher. An error about that base then names the teacher's settings."""
    changes = {"base_model": spec.teacher_model, "base_model_revision": spec.teacher_model_revision}
    changes |= {"quantization": spec.teacher_quantization, "method": "lora", "parallelism": "ddp"}
    try:
        yield spec.model_copy(update=changes)
    except LoraworksError as error:
        error.message, error.param = about_teacher(error.message), error.param and about_teacher(error.param)
        error.args = (error.message,)
        raise


def about_teacher(text: str) -> str:
    """Replace the names of the base's settings, but not where they are part of a path or a model's name."""
    text = re.sub(r'(?<![\w/"-])base_model', "teacher_model", text)
    return re.sub(r'(?<![\w/"-])quantization\b', "teacher_quantization", text)


def pin_teacher(spec: Spec, earlier: BaseModelVersion | None) -> tuple[Spec, BaseModelVersion | None]:
    """Return the spec with a hub teacher's commit as its revision, and the version of its weights."""
    if not spec.teacher_model:
        return spec, None
    with teacher_as_base(spec) as teacher:
        teacher = pin_base(teacher, earlier)
        version = current_version(teacher.base_reference)
    return spec.model_copy(update={"teacher_model_revision": teacher.base_model_revision}), version
