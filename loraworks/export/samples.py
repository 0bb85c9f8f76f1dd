"""The model's answers to `sample_prompts`, with the adapter off and on."""

from typing import Any

import torch
from transformers import GenerationConfig

from loraworks.data.prepare import Prepared
from loraworks.data.rows import RowError
from loraworks.errors import SpecError
from loraworks.export.adapter import stop_ids
from loraworks.spec import Spec

_NEW_TOKENS, _PROMPT_TOKENS = 64, 2048


def encode_prompts(spec: Spec, data: Prepared) -> list[list[int]]:
    """Called before training too, so that a bad prompt cannot fail a finished run."""
    tokenizer, template = data.vocabulary.tokenizer, data.template
    room = min(_PROMPT_TOKENS, (data.vocabulary.context or _PROMPT_TOKENS) - 1)
    encoded = []
    for number, text in enumerate(spec.sample_prompts, 1):
        if template:
            turns = [("system", spec.system_prompt), ("user", text)]
            messages = [{"role": role, "content": content} for role, content in turns if content]
            try:
                text = template.render(template.text(data.forms_used), messages, prompt=True)
            except RowError as error:
                raise SpecError(f"sample_prompts, prompt {number}: {error}", "sample_prompts") from None
        encoded.append(tokenizer(text, add_special_tokens=not template)["input_ids"])
        if not 0 < len(encoded[-1]) <= room:
            raise SpecError(
                f"sample_prompts: prompt {number} should have 1 to {room} tokens. Change it.",
                "sample_prompts",
            )
    return encoded


def sample_answers(model: Any, spec: Spec, data: Prepared) -> list[dict[str, str]]:
    prompts, stops = encode_prompts(spec, data), stop_ids(data)

    def answer(prompt: list[int]) -> str:
        room = min(_NEW_TOKENS, (data.vocabulary.context or 10**9) - len(prompt))
        greedy = GenerationConfig(
            do_sample=False, max_new_tokens=room, eos_token_id=stops or None, pad_token_id=0
        )
        ids = torch.tensor([prompt], device=model.device)
        written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=greedy)
        return str(
            data.vocabulary.tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True)
        ).strip()

    with model.disable_adapter():
        before = [answer(prompt) for prompt in prompts]
    return [
        {"prompt": text, "before": old, "after": answer(prompt)}
        for text, prompt, old in zip(spec.sample_prompts, prompts, before, strict=True)
    ]
