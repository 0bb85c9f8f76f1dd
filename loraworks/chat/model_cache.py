"""The models that a chat process keeps in memory: one base, and its most recently used adapters."""

import copy
import gc
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import PreTrainedModel

from loraworks.chat.constraints import Constraints
from loraworks.chat.envelopes import MAX_MODELS
from loraworks.chat.picture_limits import check_pixels
from loraworks.chat.requests import ModelSource
from loraworks.data.readers.rows import RowError
from loraworks.data.records.pictures import with_embedded_pictures
from loraworks.data.records.record import Message, Tools, pictures_of
from loraworks.data.rendering.renderer import TemplateDropsPictures
from loraworks.data.rendering.responses import ResponseFormat
from loraworks.data.tokens.picture_processor import published_vocabulary
from loraworks.data.tokens.tokenizing import Prompt, RecordTokenizer
from loraworks.devices.selection import PRECISIONS
from loraworks.errors import InputError, ModelError
from loraworks.formats.provenance import BaseModelVersion
from loraworks.hub.fingerprint import current_version
from loraworks.hub.loading import loading
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.loading import trained_vocabulary
from loraworks.models.base import add_new_tokens, load_base, unwrapped
from loraworks.models.description import ExportDescription
from loraworks.models.multimodal import ModelParts
from loraworks.models.saved_adapter import load_adapter
from loraworks.spec import DataSpec
from loraworks.spec.template_kwargs import TemplateKwargs

_CONTEXT = 8192


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel | PeftModel
    vocabulary: Vocabulary
    record_tokenizer: RecordTokenizer
    context: int  # tokens of a conversation and its answer together

    @property
    def has_template(self) -> bool:
        return self.vocabulary.architecture == "decoder" and bool(self.vocabulary.tokenizer.chat_template)

    @property
    def response_format(self) -> ResponseFormat:
        return self.record_tokenizer.response_format(self.has_template)

    @cached_property
    def constraints(self) -> Constraints:
        template = self.record_tokenizer.renderer.template if self.has_template else None
        return Constraints(self.vocabulary, template)

    def prompt(
        self, messages: list[Message], kwargs: TemplateKwargs | None = None, tools: Tools = None
    ) -> Prompt:
        """Return the tokens to generate from. `kwargs` override the variables that the template was given."""
        if not self.has_template and (tools or any("tool_calls" in message for message in messages)):
            raise InputError(
                "tools and tool calls cannot be used, because this model has no chat template to write them "
                "with. Leave them out.",
                "tools" if tools else "messages",
            )
        if kwargs and not self.has_template:
            raise InputError(
                "chat_template_kwargs has no effect, because this model has no chat template. Leave it out.",
                "chat_template_kwargs",
            )
        if kwargs and (problem := self.record_tokenizer.renderer.template.unread_variable(kwargs)):
            raise InputError(problem, "chat_template_kwargs")
        try:
            turns = with_embedded_pictures(messages)
            check_pixels(pictures_of(turns), "messages")
            return self.record_tokenizer.prompt(turns, self.has_template, tools, kwargs)
        except RowError as error:
            raise InputError(f"messages cannot be used: {error}", "messages") from None
        except (ModelError, TemplateDropsPictures):
            if not any("pictures" in message for message in messages):
                raise
            raise InputError(
                "messages has a picture, but this model or its chat template reads only text. Leave it out.",
                "messages",
            ) from None


class ModelCache:
    """A least-recently-used cache of models. All its sources must load the base in the same way."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.base: PreTrainedModel | None = None  # of the model that `get` last returned
        self._base_version: BaseModelVersion | None = None
        self._models: dict[ModelSource, LoadedModel] = {}

    def get(self, source: ModelSource) -> LoadedModel:
        run = ExportDescription.read(Path(source.export)).model_copy(update={"base_model": source.base_model})
        self._check_base(source, run)
        if source not in self._models and len(self._models) == MAX_MODELS:
            del self._models[next(iter(self._models))]
            gc.collect()
        found = self._models.pop(source) if source in self._models else self._load(source, run)
        self._models[source] = found
        return found

    def _check_base(self, source: ModelSource, run: ExportDescription) -> None:
        """Refuse a run whose base has changed, and drop the loaded base if it is not this source's."""
        if source.variant == "tuned" and run.method == "full":
            return
        version = current_version(run.unchecked_base if source.variant == "stock" else run.checked_base())
        if version != self._base_version:
            self.base, self._base_version, self._models = None, version, {}
            gc.collect()

    def _load(self, source: ModelSource, run: ExportDescription) -> LoadedModel:
        stock, tuned, full = source.variant == "stock", source.variant == "tuned", run.method == "full"
        vocabulary = published_vocabulary(run.unchecked_base) if stock else trained_vocabulary(run)
        if self.base is None:
            name, dtype = (
                source.export if tuned and full else run.unchecked_base,
                PRECISIONS[run.mixed_precision],
            )
            self.base = load_base(name, vocabulary.config, self.device, dtype, run.quantization)
        model = self.base
        if not (tuned and full):
            model = _copy_sharing_weights(model, own_embeddings=bool(vocabulary.spellings))
            add_new_tokens(model, vocabulary)
        if tuned and not full:
            with loading(source.export, "adapter"):
                model = load_adapter(model, source.export)
        if source.checkpoint:
            _load_checkpoint(model, source.checkpoint, bool(run.train_vision))
        spec = DataSpec(
            dataset_path=source.export,
            system_prompt=None if stock else run.system_prompt,
            max_image_pixels=None if stock else run.max_image_pixels,
        )
        return _loaded(model, vocabulary, spec, max(_CONTEXT, run.max_seq_length))


def published_model(reference: str, device: torch.device, dtype: torch.dtype) -> LoadedModel:
    """Load a hub model or a folder as it is, with no run."""
    vocabulary = published_vocabulary(reference)
    model = load_base(reference, vocabulary.config, device, dtype)
    return _loaded(model, vocabulary, DataSpec(dataset_path=reference), _CONTEXT)


def _loaded(
    model: PreTrainedModel | PeftModel, vocabulary: Vocabulary, spec: DataSpec, context: int
) -> LoadedModel:
    context = min(context, vocabulary.context or context)
    return LoadedModel(model.eval(), vocabulary, RecordTokenizer(spec, vocabulary), context)


def _copy_sharing_weights(base: PreTrainedModel, own_embeddings: bool) -> PreTrainedModel:
    """Copy the base's modules but share its tensors, so that an adapter leaves the base unchanged.

    Unloading with PEFT would leave trained biases and whole modules behind. Tensors that loading an adapter
    overwrites are copied too.
    """
    embeddings = (base.get_input_embeddings(), base.get_output_embeddings()) if own_embeddings else ()
    shared = {id(p): p for name, p in base.named_parameters() if name.rpartition(".")[2] != "bias"}
    for embedding in embeddings:
        shared.pop(id(embedding.weight), None)
    return copy.deepcopy(base, shared)


@torch.no_grad()
def _load_checkpoint(model: PreTrainedModel | PeftModel, file: str, trains_towers: bool) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in (
        ModelParts.of(unwrapped(model)).upgraded_checkpoint(load_file(file), trains_towers).items()
    ):
        if not name.startswith("heads."):
            parameters[name].copy_(tensor)
