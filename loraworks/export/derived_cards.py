"""The model cards of what is made from a finished run: a merged model, or a GGUF file."""

import json
from collections.abc import Sequence
from pathlib import Path

from loraworks.formats import outputs
from loraworks.hub.references import on_hub
from loraworks.models.description import ExportDescription

ABOUT_THE_PROCESSOR = (
    "The processor in this folder scales pictures as they were scaled in training. Give its\n"
    '`apply_chat_template` each picture as a part of a user\'s turn, `{"type": "image", "path": FILE}`.\n'
    "For some families, transformers loads the processor only if torchvision is installed."
)


def write_merged_card(run: ExportDescription, folder: Path) -> None:
    usage = [
        "## Loading it",
        "The LoRA adapter is merged into its base, so transformers loads the model with no PEFT. Its\n"
        "tokenizer and any generation config have the chat template and the stop tokens of training.",
    ]
    metadata = ["library_name: transformers", "tags: [loraworks]"]
    if run.reads_pictures:
        metadata.append("pipeline_tag: image-text-to-text")
        usage += ["Load it with `AutoModelForImageTextToText` and `AutoProcessor`.", ABOUT_THE_PROCESSOR]
    if run.system_prompt:
        usage.append(f"Send the `system_prompt` in `{outputs.DESCRIPTION}` with each request.")
    _write(run, folder, metadata, "Merged model", usage)


def write_gguf_card(run: ExportDescription, folder: Path, quantization: str, notes: Sequence[str]) -> None:
    usage = [
        "## Running it",
        "The file has the chat template, the stop tokens and any system prompt of training. In its folder:",
        f"```sh\nllama-server --model {outputs.GGUF_FILE} --jinja\n```",
        f"```sh\nollama create tuned --file {outputs.MODELFILE}\nollama run tuned\n```",
    ]
    if notes:
        usage += ["## What differs from training", "\n".join(f"- {note}" for note in notes)]
    metadata = ["pipeline_tag: text-generation", "tags: [gguf, loraworks]"]
    _write(run, folder, metadata, f"Fine-tuned model in GGUF ({quantization})", usage)


def _write(run: ExportDescription, folder: Path, metadata: list[str], title: str, usage: list[str]) -> None:
    """Write a card that has the table of facts from the run's own card."""
    base = [f"base_model: {json.dumps(run.base_model)}"] if on_hub(run.base_model) else []
    own = run.folder / outputs.CARD
    paragraphs = own.read_text(encoding="utf-8", errors="replace").split("\n\n") if own.exists() else []
    facts = [paragraph for paragraph in paragraphs if paragraph.startswith("|")][:1]
    heading = "\n".join(["---", *base, *metadata, "---", f"# {title}"])
    (folder / outputs.CARD).write_text("\n\n".join([heading, *facts, *usage]) + "\n", encoding="utf-8")
