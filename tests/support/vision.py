"""Tiny vision-language models with their real chat templates and processors, and pictures for them."""

import base64
import io
import random

import numpy as np
import torch
import transformers
from PIL import Image

from loraworks.data.tokens.picture_processor import processor_class
from tests.support import families, tiny, trl_templates

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "mistral3"]
_TEMPLATES = {
    "idefics3": "smolvlm",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
    "gemma3": "gemma3",
    "mistral3": "mistral_medium_3_5",
}
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


class _QwenWithoutVideos(transformers.Qwen3VLProcessor):
    """Its video processor needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


def processor(family):
    """transformers' own processor."""
    tokenizer = trl_templates.tokenizer(_TEMPLATES[family])
    tokenizer.pad_token, template = "</s>", {"chat_template": tokenizer.chat_template}
    if family == "idefics3":
        tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True)
        tokenizer.add_tokens([f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)], special_tokens=True)
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, **template)
    if family == "gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer,
            extra_special_tokens=named,
            **tokenizer.special_tokens_map,
            **template,
        )
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16, **template)
    if family == "mistral3":
        tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
        stock = processor_class("pixtral.processing_pixtral.PixtralProcessor")
        return stock(images, tokenizer, patch_size=4, spatial_merge_size=2, **template)
    tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 64, "longest_edge": 32 * 32}, patch_size=4
    )
    return _QwenWithoutVideos(images, tokenizer, **template)


def save_checkpoint(folder, family):
    made, config = processor(family), families.config(family)
    config.image_token_id = made.tokenizer.image_token_id if family == "gemma3" else made.image_token_id
    if family == "gemma3":
        config.mm_tokens_per_image = 16  # more than its sliding window
    if family == "mistral3":
        config.vision_config.image_size = 32
    config.initializer_range = config.vision_config.initializer_range = 0.2
    config.text_config.eos_token_id = made.tokenizer.eos_token_id
    torch.manual_seed(0)
    model = families.published_class(family)._from_config(config)
    if family == "gemma3":  # it starts as zero, which would hide the picture
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def picture(seed, size=None):
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(12, 40, 2)
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def chat(content, answer):
    """`content` is a list of texts and pictures."""
    parts = [{"type": "text", "text": each} if isinstance(each, str) else part(each) for each in content]
    return tiny.chat(parts if any(each["type"] != "text" for each in parts) else "".join(content), answer)


def conversations(count=6):
    """Two questions about one picture, a row with none, one with two, and then rows with one of their own."""
    rng, shared = random.Random(0), picture(0)
    contents = [
        [shared, "the ferry"],
        [shared, "the bell"],
        ["no pier"],
        ["deck ", picture(1), " or ", picture(2, (30, 14)), " rope"],
        *([picture(seed), "the ferry"] for seed in range(3, count)),
    ]
    return [chat(content, tiny.sentence(rng, 1, 3)) for content in contents[:count]]


def model_inputs(made, messages, prompt=False):
    """What the processor's own `apply_chat_template` gives for a conversation in OpenAI's format."""

    def converted(each):
        if each["type"] == "text":
            return each
        content = base64.b64decode(each["image_url"]["url"].partition(",")[2])
        return {"type": "image", "image": Image.open(io.BytesIO(content))}

    turns = [
        turn
        | {"content": [{"type": "text", "text": text}] if isinstance(text, str) else [*map(converted, text)]}
        for turn in messages
        for text in [turn["content"]]
    ]
    return made.apply_chat_template(
        turns, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
    )


def labelled(made, row):
    """The inputs of a conversation with one answer, and its labels: the answer, without a last line break."""
    inputs = model_inputs(made, row["messages"])
    labels = inputs["input_ids"].clone()
    labels[:, : model_inputs(made, row["messages"][:-1], prompt=True)["input_ids"].shape[1]] = -100
    if made.tokenizer.decode(labels[0, -1]) == "\n":
        labels[0, -1] = -100
    return {**inputs, "labels": labels}


def mean_loss(model, made, rows):
    """The loss of a step on these rows, from plain transformers, one row at a time."""
    batches = [labelled(made, row) for row in rows]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    losses = (model(**batch, use_cache=False).loss for batch in batches)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
