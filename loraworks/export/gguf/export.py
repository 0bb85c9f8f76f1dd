"""A whole export, top to bottom: refuse what cannot work, merge, convert, and check the file."""

import gc
import os
from pathlib import Path

from pydantic import BaseModel

from loraworks.errors import ConflictError, writing_to
from loraworks.export.derived_cards import write_gguf_card
from loraworks.export.gguf.architecture import Architecture
from loraworks.export.gguf.file import FileCheck, check_file, write_file
from loraworks.export.gguf.modelfile import modelfile
from loraworks.export.gguf.prompts import CONVERSATIONS, Prompts
from loraworks.export.gguf.quantization import FILE_TYPES, check_quantization, quantize_with_llama_cpp
from loraworks.export.gguf.tensors import tensors_in
from loraworks.export.gguf.vocabulary import GgufVocabulary
from loraworks.export.merge import merge
from loraworks.formats import outputs
from loraworks.inference.loading import trained_vocabulary
from loraworks.ipc.progress import ProgressCallback, ProgressReporter, ignore_progress
from loraworks.models.description import ExportDescription
from loraworks.spec.export import DEFAULT_QUANTIZATION, GgufQuantization
from loraworks.system.sizes import MIB

_SHARD_BYTES = 256 * MIB  # the merge holds one shard in memory


class ExportResult(BaseModel):
    format: str = "gguf"
    quantization: str
    architecture: str
    pre_tokenizer: str
    size_bytes: int
    check: FileCheck
    notes: list[str]  # what llama.cpp or Ollama will do differently from training


def export_gguf(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    quantization: GgufQuantization = DEFAULT_QUANTIZATION,
    on_progress: ProgressCallback = ignore_progress,
) -> ExportResult:
    """Write `model.gguf`, a Modelfile and a card, from a run's output, its adapter or a merged model."""
    run, output = ExportDescription.read(Path(folder)), Path(output).expanduser().resolve()
    check_quantization(quantization)
    if output.is_file() or any(output.glob("*")):
        raise ConflictError(f"{output} is not empty. Choose a new folder for the export.")
    trained = trained_vocabulary(run)
    architecture, prompts = Architecture.of(trained.config), Prompts.of(run, trained.tokenizer)
    examples = [prompt for each in CONVERSATIONS if (prompt := prompts.render(each.messages, each.tools))]
    vocabulary = GgufVocabulary.of(trained, prompts.template.terminator_id)
    vocabulary, opening = vocabulary.fitted_to(examples, run.chat)
    prompts = prompts.starting_with(opening)
    length = min(run.max_seq_length, architecture.context)
    for_ollama, notes = modelfile(prompts, vocabulary, run.system_prompt, length)
    notes = [*_notes(run, prompts), *architecture.notes(), *vocabulary.notes(), *notes]

    progress = ProgressReporter(on_progress)
    with writing_to(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with outputs.published(output) as target:
            (scratch := target / ".scratch").mkdir(parents=True)
            tensors = tensors_in(_whole_model(run, scratch, progress), architecture)
            progress.update(phase="converting")
            file, is_direct = target / outputs.GGUF_FILE, quantization in FILE_TYPES
            first, first_type = (file, quantization) if is_direct else (scratch / outputs.GGUF_FILE, "f16")
            write_file(first, architecture, vocabulary, prompts.source, tensors, first_type, progress.update)
            if not is_direct:
                quantize_with_llama_cpp(first, file, quantization, progress.update)
            progress.update(phase="checking")
            check = check_file(file, vocabulary, prompts.source, tensors, progress.update)
            outputs.remove(scratch)
            (target / outputs.MODELFILE).write_text(for_ollama, encoding="utf-8")
            write_gguf_card(run, target, quantization, notes)
    return ExportResult(
        quantization=quantization,
        architecture=architecture.family.architecture,
        pre_tokenizer=vocabulary.pre_tokenizer.name,
        size_bytes=(output / outputs.GGUF_FILE).stat().st_size,
        check=check,
        notes=notes,
    )


def _whole_model(run: ExportDescription, scratch: Path, progress: ProgressReporter) -> Path:
    """Return the folder of the whole model. A merge is stored in fp32, so that it is rounded only once."""
    if run.method == "full":
        return run.folder
    progress.update(phase="merging")
    merge(
        run.folder,
        scratch / outputs.MERGED,
        dtype="fp32",
        max_shard_bytes=_SHARD_BYTES,
        between=progress.update,
    )
    gc.collect()
    return scratch / outputs.MERGED


def _notes(run: ExportDescription, prompts: Prompts) -> list[str]:
    notes = ["The file generates text, and does not have the run's heads."] if run.heads else []
    if run.reads_pictures:
        notes.append(
            "The run was trained on pictures, but this file is text-only. To use it with pictures, serve "
            "the adapter or a merge."
        )
    if "enable_thinking" in prompts.fixed_variables:
        notes.append("Thinking is off, as it was in training, and a request cannot turn it on.")
    if not run.chat:
        notes.append("The run was trained on plain text, so its template only joins a chat's messages.")
    elif prompts.template.terminator_id is None:
        notes.append(
            f"A turn ends in `{prompts.template.terminator!r}`, which is not a token. Send it to "
            "llama-server as `stop`."
        )
    return notes
