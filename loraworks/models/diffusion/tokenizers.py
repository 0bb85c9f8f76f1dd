"""The CLIP tokenizers of a Stable Diffusion model."""

from typing import Any

import transformers

from loraworks.errors import ModelError
from loraworks.models.diffusion.layout import Layout
from loraworks.models.hub import loading


def load_tokenizers(layout: Layout) -> dict[str, Any]:
    """By the text encoder that each is for."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = {}
    for encoder in layout.encoders:
        part = encoder.replace("text_encoder", "tokenizer")
        # With no files, transformers makes an empty tokenizer and says nothing.
        files = [layout.folder / part / name for name in ("vocab.json", "tokenizer.json") if layout.folder]
        if not any(file.exists() for file in files):
            raise ModelError(
                f'base_model "{layout.name}" has no {part}/ with a vocabulary. Save the whole pipeline.',
                "base_model",
            )
        with loading(layout.name, part):
            found[encoder] = tokenizer = transformers.CLIPTokenizer.from_pretrained(str(files[0].parent))
        positions = layout.configs[encoder].get("max_position_embeddings", 77)
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    return found
