"""Keeping a multimodal model able to read images and sound wherever its result is loaded."""

import json
import shutil
from pathlib import Path

from loraworks.hub.download import download

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def copy_processor_files(base: str, target: Path) -> None:
    """Copy those of the processor's files that the model `base` has and `target` lacks."""
    source = download(base).folder
    # A processor would prefer its chat_template.json to the template of training, if there is one.
    template = [] if (target / "chat_template.jinja").exists() else ["chat_template.json"]
    for name in (*_PROCESSOR_FILES, *template):
        if (source / name).is_file() and not (target / name).exists():
            shutil.copyfile(source / name, target / name)


def set_picture_size(folder: Path, size: dict[str, int]) -> None:
    """Make the processor in `folder` scale pictures as they were scaled in training."""
    for name, key in (("preprocessor_config.json", None), ("processor_config.json", "image_processor")):
        whole = json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}
        if settings := whole.get(key) if key else whole:
            settings["size"] = size
            for older_name in ("min_pixels", "max_pixels"):  # which would override `size`
                settings.pop(older_name, None)
            (folder / name).write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")
