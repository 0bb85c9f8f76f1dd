"""Greedy answers from transformers and PEFT alone."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


def user(text):
    return [{"role": "user", "content": text}]


def greedy(base, adapter, messages, most=12, tuned=True):
    tokenizer, model = AutoTokenizer.from_pretrained(adapter), AutoModelForCausalLM.from_pretrained(base)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = PeftModel.from_pretrained(model, adapter) if tuned else model
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    stops = GenerationConfig.from_pretrained(adapter).eos_token_id
    with torch.no_grad():
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=most, eos_token_id=stops)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
