"""What preparing data needs to know of a model. No weights are loaded."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import transformers

from loraworks.errors import ModelError
from loraworks.models.hub import loading, location
from loraworks.paths import check_model_name


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    config: Any
    size: int  # rows of the embedding, which may be more or fewer than the tokenizer has
    context: int | None
    stop_ids: frozenset[int]  # what the model's publisher says ends its output

    def digest(self) -> str:
        tokenizer = self.tokenizer
        described = [
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            self.size,
            transformers.__version__,
        ]
        text = tokenizer.backend_tokenizer.to_str() + json.dumps(described, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


def load_config(name: str) -> Any:
    check_model_name(name)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with loading(name, "configuration"):
        return transformers.AutoConfig.from_pretrained(location(name), trust_remote_code=False)


def load_vocabulary(name: str) -> Vocabulary:
    config = load_config(name)
    with loading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(location(name), trust_remote_code=False)
    # With no tokenizer files, transformers makes an empty tokenizer and says nothing.
    if (
        not hasattr(tokenizer, "backend_tokenizer")
        or not tokenizer("a b", add_special_tokens=False)["input_ids"]
    ):
        raise ModelError(
            f'base_model "{name}" has no tokenizer.json. Save its tokenizer into the same folder.',
            "base_model",
        )
    text = config.get_text_config()
    stops = [tokenizer.eos_token_id, getattr(text, "eos_token_id", None)]
    with suppress(OSError):
        stops.append(transformers.GenerationConfig.from_pretrained(location(name)).eos_token_id)
    stop_ids = {i for stop in stops for i in (stop if isinstance(stop, list) else [stop]) if i is not None}
    size = getattr(text, "vocab_size", None) or len(tokenizer)
    return Vocabulary(
        tokenizer, config, size, getattr(text, "max_position_embeddings", None), frozenset(stop_ids)
    )
