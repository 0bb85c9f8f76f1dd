"""The model card of an adapter, or of a fully fine-tuned model."""

import json
import re
from pathlib import Path

from loraworks.data.prepare import PreparedData
from loraworks.export.derived_cards import ABOUT_THE_PROCESSOR
from loraworks.export.serving import serving_with_vllm
from loraworks.formats import outputs
from loraworks.formats.report import ExportedStep
from loraworks.hub.references import trusted
from loraworks.models.base import model_class
from loraworks.spec import Spec
from loraworks.spec.paths import HUB_ID


def model_card(spec: Spec, data: PreparedData, exported: ExportedStep, folder: Path) -> str:
    """Return the README.md for `folder`, which already has the weights and the tokenizer."""
    title = "Fine-tuned model" if spec.method == "full" else "LoRA adapter"
    sections = [f"{_front_matter(spec, data)}\n# {title}", _facts(spec, data, exported), _loading(spec, data)]
    if data.vocabulary.architecture == "decoder":
        sections.append(_serving(spec, data, folder))
    return "\n\n".join(sections) + "\n"


def _front_matter(spec: Spec, data: PreparedData) -> str:
    full, encoder = spec.method == "full", data.vocabulary.architecture == "encoder"
    lines = [f"base_model: {json.dumps(spec.base_model)}"] if HUB_ID.fullmatch(spec.base_model) else []
    task = (
        "text-classification" if encoder else "image-text-to-text" if data.has_pictures else "text-generation"
    )
    lines += [
        f"library_name: {'transformers' if full else 'peft'}",
        f"pipeline_tag: {task}",
        f"tags: [{'' if full else 'lora, '}loraworks]",
    ]
    return "\n".join(["---", *lines, "---"])


def _facts(spec: Spec, data: PreparedData, exported: ExportedStep) -> str:
    facts = {
        "Name": spec.name,
        "Base model": spec.base_model,
        "Commit of the base": spec.base_model_revision,
        "Objective": None if spec.objective in ("auto", "sft") else spec.objective,
        # A folder's path is left out, since the card may be published.
        "Teacher": spec.teacher_model if spec.teacher_model_revision else None,
        "Data": ", ".join(part.name for part in data.parts),
        "Training sequences": len(data.train),
        "Steps": exported.exported_step,
        "Rank and alpha": f"{spec.rank}, {spec.alpha:g}" if spec.method == "lora" else None,
        "Also trained": {"projector": "the projector", True: "the projector and the vision tower"}.get(
            spec.train_vision
        ),
        "Most pixels of a picture": spec.max_image_pixels and f"{spec.max_image_pixels:,}",
        "Quantisation of the base": None if spec.quantization == "none" else spec.quantization,
        "Heads": ", ".join(f"{head.name} ({head.kind})" for head in spec.heads) or None,
        "Learning rate": f"{spec.learning_rate:g}, {spec.lr_scheduler}",
    }
    if exported.eval_loss_after is not None and exported.eval_loss_before is not None:
        name = exported.held_out_measure
        before, after = exported.held_out_before[name], exported.held_out_after[name]
        facts[f"Held-out {name}"] = f"{before:.4f} before, {after:.4f} after"
    rows = [f"| {name} | {_escaped(value)} |" for name, value in facts.items() if value is not None]
    return "\n".join(["| | |", "|---|---|", *rows])


def _loading(spec: Spec, data: PreparedData) -> str:
    vocabulary, auto = data.vocabulary, model_class(data.vocabulary.config).__name__
    folder = outputs.MODEL if spec.method == "full" else outputs.ADAPTER
    trust = ", trust_remote_code=True" if trusted(spec.base_reference) else ""
    reader = "processor" if data.has_pictures else "tokenizer"
    code = [f"from transformers import {auto}, Auto{reader.title()}, GenerationConfig", ""]
    if spec.method == "full":
        code += [f"model = {auto}.from_pretrained({folder!r}{trust})"]
    else:
        revision = f", revision={spec.base_model_revision!r}" if spec.base_model_revision else ""
        code = ["from peft import PeftModel", *code]
        code += [f"model = {auto}.from_pretrained({spec.base_model!r}{revision}{trust})"]
        if vocabulary.size > vocabulary.config.get_text_config().vocab_size:
            code += [f"model.resize_token_embeddings({vocabulary.size})"]
        code += [f"model = PeftModel.from_pretrained(model, {folder!r})"]
    if vocabulary.architecture == "decoder":
        code += [f"model.generation_config = GenerationConfig.from_pretrained({folder!r})"]
    code += [f"{reader} = Auto{reader.title()}.from_pretrained({folder!r}{trust})"]
    paragraphs = [
        "## Loading it",
        f"Run this page's code and commands in the folder that holds `{folder}/`.",
        f"Use the {reader} and any generation config in this folder: they have the chat template and the\n"
        "stop tokens of training.",
        "\n".join(["```python", *code, "```"]),
    ]
    if data.has_pictures:
        paragraphs.append(ABOUT_THE_PROCESSOR)
    if spec.method == "lora" and auto == "AutoModelForImageTextToText":
        paragraphs.append(
            "Use this class even for text alone. `AutoModelForCausalLM` may build a class with other module\n"
            "names, on which PEFT only warns and the adapter has no effect."
        )
    if spec.heads:
        paragraphs.append(f'`loraworks.load("{folder}").predict(["a text"])` runs the heads too.')
    return "\n\n".join(paragraphs)


def _serving(spec: Spec, data: PreparedData, folder: Path) -> str:
    serving = serving_with_vllm(spec, data.vocabulary.config, folder, data.has_pictures)
    paragraphs = ["## Serving it with vLLM"]
    if serving.reasons_to_merge:
        paragraphs.append("Merge this adapter into its base, and serve the result:")
        paragraphs.append("\n".join(f"- {reason}" for reason in serving.reasons_to_merge))
    paragraphs.append("\n".join(["```sh", *serving.commands, "```"]))
    if spec.method == "lora" and not serving.reasons_to_merge:
        paragraphs.append(
            "Ask for the model `tuned`, and set `stop_token_ids` to the `eos_token_id` in this folder's\n"
            "`generation_config.json`."
        )
    if spec.system_prompt:
        paragraphs.append(f"Send the `system_prompt` in `{outputs.DESCRIPTION}` with each request.")
    if spec.heads:
        paragraphs.append("vLLM generates text, and does not run the heads.")
    return "\n\n".join(paragraphs)


def _escaped(value: object) -> str:
    """Return a user's text on one line, with nothing left in it that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>|&]", lambda match: "\\" + match[0], " ".join(str(value).split()))
