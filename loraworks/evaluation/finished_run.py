"""Evaluating a finished run. It needs none of the training data."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loraworks.data.readers.sources import Uploads
from loraworks.data.tokens.examples import Example
from loraworks.devices.selection import choose_device, process_settings
from loraworks.errors import DoesNotFitError, SpecError, writing_to
from loraworks.evaluation.comparison import Comparison, ComparisonResult
from loraworks.fast.backend import backend_for
from loraworks.fast.check import choose_path, failed_parts
from loraworks.inference.loading import load_text_model, trained_vocabulary
from loraworks.ipc.progress import ProgressCallback, ProgressReporter
from loraworks.models.description import ExportDescription
from loraworks.spec import Spec
from loraworks.system.out_of_memory import unless_out_of_memory
from loraworks.system.torchrun import RankInfo

log = logging.getLogger(__name__)

_CHECK_TEXT = "The fast path is compared with the plain one on this sentence, before either is used."


@dataclass(frozen=True)
class EvaluationReport(ComparisonResult):
    """The result of an evaluation job."""

    notes: list[str]


def run_evaluation(
    spec: Spec, folder: Path, uploads: Uploads, on_progress: ProgressCallback, output: Path | None = None
) -> EvaluationReport:
    """Evaluate the model that was exported to `folder`.

    The spec gives only the evaluations, how their files are read, and the device. Each row's answers are
    written under `output`.
    """
    if not (spec.evaluations or spec.sample_prompts):
        raise SpecError("There is nothing to evaluate. Set evaluations or sample_prompts.", "evaluations")
    progress, description = ProgressReporter(on_progress), ExportDescription.read(folder)
    progress.update(phase="preparing")
    description.checked_base()  # the result is compared with its base, also after full fine-tuning
    vocabulary, device = trained_vocabulary(description), choose_device(spec, RankInfo())
    spec = description.applied_to(spec)
    if vocabulary.architecture == "encoder" and not spec.heads:  # training inferred its head from the data
        heads, columns = [head.settings for head in description.heads], description.inputs.columns
        spec = spec.model_copy(update={"heads": heads, "columns": spec.columns or columns})
    spec.check_head_settings()
    comparison = Comparison(
        spec, vocabulary, description.outputs, description.chat, uploads, description.tool_context
    )

    def run() -> EvaluationReport:
        progress.update(phase="loading")
        text_model = load_text_model(description, spec, vocabulary, device, trainable=spec.fast_path)
        fallbacks: list[str] = []
        if spec.fast_path:
            ids = np.array(vocabulary.tokenizer(_CHECK_TEXT)["input_ids"])
            backend = backend_for(spec, vocabulary.config, device, text_model.plain.dtype)
            text_model.path, choice = choose_path(text_model.plain, [Example(0, ids, ids)], backend)
            fallbacks = [*failed_parts(text_model.plain, choice), *choice.fallbacks]
            if not choice.used and vocabulary.architecture == "decoder":
                fallbacks = [f"{choice.reason} The plain path is used."]
        for note in (*comparison.notes, *fallbacks):
            log.warning("%s", note)
        compared = comparison.run(text_model, progress, output)
        notes = [*comparison.notes, *fallbacks, *comparison.notes_on_failures()]
        return EvaluationReport(compared.samples, compared.evaluations, notes)

    with process_settings(spec, device), writing_to(output) if output else nullcontext():
        if (result := unless_out_of_memory(run)) is None:
            raise DoesNotFitError(
                "The model does not fit in this device's memory. Use a larger one.", "device"
            )
    return result
