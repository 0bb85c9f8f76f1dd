"""The models that a prediction can run: a finished run's result, or a base model as it is."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from loraworks.data.rendering.templates import ChatTemplate
from loraworks.data.tokens.picture_processor import published_vocabulary
from loraworks.data.tokens.tokenizing import resolve_lengths
from loraworks.devices.selection import PRECISIONS, choose_precision
from loraworks.errors import ModelError, SpecError
from loraworks.formats import outputs
from loraworks.hub.families import family_of
from loraworks.hub.fingerprint import current_version
from loraworks.hub.pinning import pin_base
from loraworks.hub.quantization import stored_quantization, with_stored_quantization
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.loading import load_text_model, prediction_spec, trained_vocabulary
from loraworks.inference.text_model import TextModel
from loraworks.models.base import load_base
from loraworks.models.description import ExportDescription
from loraworks.predictions.trained_run import TrainedRun
from loraworks.spec import Spec
from loraworks.spec.prediction import BaseModelSettings


@dataclass(frozen=True)
class PredictingModel:
    run: TrainedRun
    spec: Spec
    digest: str  # of all about the model that decides its predictions
    vocabulary: Callable[[], Vocabulary]
    load: Callable[[Vocabulary, torch.device], TextModel]


def result_of_run(folder: Path, device: str) -> PredictingModel:
    """Return a finished run's result, which is loaded as `load()` does it."""
    description = ExportDescription.read(folder)
    spec, total = prediction_spec(description, device), hashlib.sha256()
    for path in sorted(filter(Path.is_file, description.folder.iterdir())):
        with path.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return PredictingModel(
        run=TrainedRun.read(description.folder / outputs.DESCRIPTION),
        spec=spec,
        digest=total.hexdigest(),
        vocabulary=lambda: trained_vocabulary(description),
        load=lambda vocabulary, device: load_text_model(description, spec, vocabulary, device),
    )


def base_model(spec: Spec) -> PredictingModel:
    """Return the spec's base. If it has no chat template, it goes on from each prompt as from plain text."""
    spec = pin_base(spec, None)
    vocabulary = published_vocabulary(spec.base_reference)
    if vocabulary.architecture == "encoder":
        raise ModelError(
            f'base_model "{spec.base_model}" is an encoder, which generates no text. Use a decoder, or name '
            "a run that has trained a head on it.",
            "base_model",
        )
    spec, _ = with_stored_quantization(spec, stored_quantization(vocabulary.config.to_dict()))
    spec = spec.model_copy(update={"max_seq_length": resolve_lengths(spec, vocabulary)[0]})
    if chat := vocabulary.architecture == "decoder" and bool(vocabulary.tokenizer.chat_template):
        terminator = ChatTemplate(vocabulary.tokenizer, None, spec.chat_template_kwargs).terminator_id
        if terminator is not None:
            vocabulary = replace(vocabulary, stop_ids=vocabulary.stop_ids | {terminator})
    else:
        needing = ["chat_template_kwargs", *["system_prompt"] * (vocabulary.architecture == "decoder")]
        for name in filter(spec.differs, needing):
            raise SpecError(f'{name} needs a chat template, and "{spec.base_model}" has none.', name)

    def load(vocabulary: Vocabulary, device: torch.device) -> TextModel:
        dtype = PRECISIONS[choose_precision(spec, device)]
        model = load_base(spec.base_reference, vocabulary.config, device, dtype, spec.quantization)
        return TextModel(
            spec, model.requires_grad_(False), vocabulary, [], dtype, sorted(vocabulary.stop_ids), []
        )

    settings = spec.model_dump_json(include=set(BaseModelSettings.model_fields) - {"device"})
    return PredictingModel(
        run=TrainedRun(
            chat=chat,
            system_prompt=spec.system_prompt,
            heads=[],
            reads_pictures=chat and bool(family_of(vocabulary.config).vision),
        ),
        spec=spec,
        digest=f"{settings} {current_version(spec.base_reference).model_dump_json()} {vocabulary.digest()}",
        vocabulary=lambda: vocabulary,
        load=load,
    )
