"""The other trainers' settings for vision-language models."""

import math
import re

from loraworks.importing.translation import Translation

_LLAMAFACTORY_PIXELS = 768 * 768
_HAS_ONE_SIZE = re.compile("gemma-?3|medgemma", re.IGNORECASE)  # its processor has no size to lower
# Such as model.language_model.layers.[\d]+.(mlp|self_attn).(q|k|v|o)_proj, in which the last group counts.
_PROJECTIONS = re.compile(r".*layers.*\(((?:\w+\|)*\w+)\)_proj\$?")


def set_for_llamafactory(job: Translation, has_pictures: bool) -> None:
    source = job.source
    if source.get("freeze_language_model", bool):
        raise source.error(
            "freeze_language_model", "cannot be imported. The language model is always trained."
        )
    source.note_if_set("not_needed", "freeze_language_model", "The language model is always trained.")
    source.note_if_set(
        "not_needed", "video_max_pixels video_min_pixels video_fps video_maxlen", "Videos are not read."
    )
    freezes = "freeze_vision_tower freeze_multi_modal_projector"
    if not has_pictures:
        names = f"image_max_pixels image_min_pixels media_dir {freezes}"
        source.note_if_set("not_needed", names, "No dataset has an images column.")
        return
    _set_size(job, source.get("image_max_pixels", int, _LLAMAFACTORY_PIXELS), "image_max_pixels")
    source.note_if_set("different", "image_min_pixels", "The model's processor decides the smallest size.")
    source.note_if_set(
        "different", "media_dir", "A picture's path starts at the folder of the file that names it."
    )
    tower, projector = (not source.get(name, bool, True) for name in freezes.split())
    if not (tower or projector):
        source.note_if_set("not_needed", freezes, "The vision tower and the projector are frozen by default.")
        return
    job.set("train_vision", tower or "projector", freezes)
    if not projector:
        source.note("different", "freeze_vision_tower", "The projector is trained with the vision tower.")


def set_for_axolotl(job: Translation) -> None:
    source = job.source
    if size := source.get("image_size", int | tuple[int, int]):
        _set_size(job, size**2 if isinstance(size, int) else math.prod(size), "image_size")
        source.note("different", "image_size", "A picture keeps its shape, and is not padded to this size.")
    if "processor_type" in source:
        message = (
            f"Axolotl does not apply it to rows with pictures. Here a row may have "
            f"{job.spec['max_seq_length']} tokens, with its pictures'. Check with `loraworks data`."
        )
        source.note("different", "sequence_len", message)
    source.note_if_set("different", "image_resize_algorithm", "The model's processor scales the pictures.")
    source.note_if_set("not_needed", "skip_prepare_dataset", "The data is always tokenised once, and cached.")
    if source.get("freeze_mm_modules", bool):
        source.note(
            "not_needed", "freeze_mm_modules", "The vision tower and the projector are frozen by default."
        )
        source.note_if_set("not_needed", "processor_type", "The model's own processor is used.")
    else:
        message = "The vision tower and the projector stay frozen. To train them, set train_vision."
        source.note_if_set("different", "processor_type freeze_mm_modules", message)


def projections_in(job: Translation, modules: list[str], name: str) -> list[str]:
    """Return the modules' names, also if they are a regular expression for the language model's."""
    if len(modules) != 1 or not (found := _PROJECTIONS.fullmatch(modules[0])):
        return modules
    message = "The regular expression became names, which match in every layer of the language model."
    job.source.note("different", name, message)
    return [f"{each}_proj" for each in found[1].split("|")]


def _set_size(job: Translation, pixels: int, name: str) -> None:
    if _HAS_ONE_SIZE.search(f"{job.spec.get('base_model')} {job.source.get('template', str)}"):
        job.source.note_if_set("different", name, "Gemma 3 scales every picture to one size.")
    else:
        job.set("max_image_pixels", pixels, name)
