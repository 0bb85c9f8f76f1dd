"""Loading a model's config and tokenizer, which is all that preparing data needs. No weights are loaded."""

import copy
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

from loraworks.errors import ModelError, SpecError
from loraworks.hub.download import derived_from, download
from loraworks.hub.loading import loading
from loraworks.hub.references import on_hub
from loraworks.spec.paths import check_model_name

Architecture = Literal["decoder", "encoder", "encoder_decoder"]


def architecture(config: PreTrainedConfig) -> Architecture:
    if config.is_encoder_decoder:
        return "encoder_decoder"
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "encoder" if masked and not getattr(config, "is_decoder", False) else "decoder"


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer and config, with the facts about its tokens that they give together."""

    tokenizer: PreTrainedTokenizerFast
    config: PreTrainedConfig
    size: int  # rows of the embedding, which may be more or fewer than the tokenizer has
    context: int | None  # the longest sequence that the model takes, in tokens
    stop_ids: frozenset[int]  # the tokens that end generation, as the model's publisher lists them
    spellings: dict[int, list[int]] = field(default_factory=dict)  # what each new token used to be split into
    name: str = ""  # of the model, by which its processor is loaded

    @property
    def architecture(self) -> Architecture:
        return architecture(self.config)

    def with_tokens(self, tokens: list[str]) -> "Vocabulary":
        """Return a copy whose tokenizer has these new tokens."""
        if not tokens:
            return self
        known, grown = self.tokenizer.get_vocab(), copy.deepcopy(self.tokenizer)
        for token in tokens:
            if token in known or not token.strip():
                raise SpecError(
                    f'new_tokens: "{token}" is blank, or is a token already. Leave it out.', "new_tokens"
                )
        grown.add_tokens([transformers.AddedToken(token, normalized=False) for token in tokens])
        spellings = {
            grown.convert_tokens_to_ids(token): self.tokenizer(token, add_special_tokens=False)["input_ids"]
            or [0]
            for token in tokens
        }
        return replace(self, tokenizer=grown, size=max(self.size, len(grown)), spellings=spellings)

    def digest(self) -> str:
        """Return a hash of everything here that affects how text is tokenised."""
        tokenizer = self.tokenizer
        described = [
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            self.size,
            transformers.__version__,
        ]
        text = tokenizer.backend_tokenizer.to_str() + json.dumps(described, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


def load_config(name: str) -> PreTrainedConfig:
    if not on_hub(name):
        check_model_name(name)
    source = download(name)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with loading(name, "configuration"):
        return transformers.AutoConfig.from_pretrained(source.name, **source.options)


def load_vocabulary(name: str, exported: str | None = None) -> Vocabulary:
    """Load a model's config, tokenizer and stop tokens. The last two come from `exported`, if given."""
    config, source = load_config(name), derived_from(name, Path(exported)) if exported else download(name)
    # Some tokenizers are chosen by the model's hub id. Others are found only by looking into the folder.
    where = source.name if (source.folder / "tokenizer.json").exists() else source.folder
    with loading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(where, **source.options)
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
        stops.append(transformers.GenerationConfig.from_pretrained(source.folder).eos_token_id)
    stop_ids = {i for stop in stops for i in (stop if isinstance(stop, list) else [stop]) if i is not None}
    size = getattr(text, "vocab_size", None) or len(tokenizer)
    context = getattr(text, "max_position_embeddings", None)
    if context and architecture(config) == "encoder":  # RoBERTa's positions start at 2
        context = min(context - 2 * (context % 8 == 2), tokenizer.model_max_length)
    return Vocabulary(tokenizer, config, size, context, frozenset(stop_ids), name=name)
