"""Running a loaded model's heads on a few inputs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from loraworks.chat.head_requests import PredictRequest, PredictResult
from loraworks.chat.model_cache import LoadedModel
from loraworks.chat.picture_limits import check_pixels
from loraworks.data.readers.rows import RowError
from loraworks.data.records.prediction_inputs import input_record
from loraworks.data.records.record import PictureFile
from loraworks.data.tokens.sequences import TokenSequence
from loraworks.data.tokens.tokenizing import RecordTokenizer
from loraworks.devices.selection import PRECISIONS, attention_settings
from loraworks.errors import InputError, TooLargeError
from loraworks.hub.families import family_of
from loraworks.inference.heads import Head
from loraworks.inference.loading import prediction_spec, tokenize_inputs, trained_heads
from loraworks.inference.text_model import TextModel
from loraworks.models.description import ExportDescription
from loraworks.spec import Spec
from loraworks.system.sizes import MIB, format_size

# Chats wait while the heads run, and the API holds the whole response.
_MAX_TOKENS, _MAX_BYTES = 16_384, 8 * MIB
_NUMBER_BYTES = 24  # in JSON, with its punctuation
_ADVICE = "Send fewer inputs, or predict on a file with POST /predictions."


@dataclass(frozen=True)
class _Heads:
    run: ExportDescription
    spec: Spec
    heads: list[Head]
    tokenizer: RecordTokenizer


_loaded_heads = WeakKeyDictionary[torch.nn.Module, _Heads]()  # they go when the cache drops their model


def predict(loaded: LoadedModel, request: PredictRequest) -> PredictResult:
    if not (own := _loaded_heads.get(loaded.model)):
        run, device = ExportDescription.read(Path(request.source.export)), loaded.model.device
        spec, heads = prediction_spec(run, device.type), trained_heads(run, loaded.vocabulary, device)
        own = _loaded_heads[loaded.model] = _Heads(run, spec, heads, RecordTokenizer(spec, loaded.vocabulary))
    check_pixels(pictures := list(_pictures(request.inputs, own)), "inputs")
    if pictures and not (own.run.chat and family_of(loaded.vocabulary.config).vision):
        raise InputError("inputs has a picture, but this model reads only text. Leave it out.", "inputs")
    sequences = tokenize_inputs(request.inputs, own.tokenizer, own.spec, own.run.chat)
    _check_size(sequences, own.heads, request.top_labels)
    dtype = PRECISIONS[own.run.mixed_precision]
    model = TextModel(own.spec, loaded.model, loaded.vocabulary, own.heads, dtype, [], [])
    with attention_settings():
        data = model.predict([each.example() for each in sequences], request.top_labels)
    return PredictResult(
        data=data, truncated=[index for index, each in enumerate(sequences) if each.truncated]
    )


def _pictures(inputs: list[Any], own: _Heads) -> Iterator[PictureFile]:
    for given in inputs:
        with suppress(RowError):  # `tokenize_inputs` reports it, with its place
            yield from input_record(given, own.spec, own.run.chat).pictures()


def _check_size(sequences: list[TokenSequence], heads: list[Head], top_labels: int) -> None:
    if (tokens := sum(len(each.ids) for each in sequences)) > _MAX_TOKENS:
        raise TooLargeError(
            f"The inputs have {tokens:,} tokens, and the limit is {_MAX_TOKENS:,}. {_ADVICE}", "inputs"
        )
    words = sum(len(each.extras.get("words", ())) for each in sequences)
    size = 0
    for head in heads:
        outputs = head.outputs
        numbers = min(top_labels, outputs.width) if head.spec.kind == "classification" else outputs.width
        each = numbers * (_NUMBER_BYTES + max(map(len, outputs.labels), default=0))
        size += each * (words if head.spec.level == "token" else len(sequences))
    if size > _MAX_BYTES:
        raise TooLargeError(
            f"The answer could take {format_size(size)}, and the limit is {format_size(_MAX_BYTES)}. "
            f"{_ADVICE}",
            "inputs",
        )
