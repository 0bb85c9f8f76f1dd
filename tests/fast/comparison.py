"""The same batch through stock PEFT and through the fast path."""

import random

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from loraworks.data.tokens.examples import Example
from loraworks.fast.backend import Backend
from loraworks.fast.layers import join_weights
from loraworks.fast.path import FastPath
from loraworks.models.dropout import DropoutContext
from tests.support import families, tiny


def adapted(kind, lora=None, **changes):
    model = get_peft_model(
        tiny.model(kind, **changes),
        LoraConfig(r=4, lora_alpha=12, **{"target_modules": "all-linear"} | (lora or {})),
    )
    return shaken(model)


def shaken(model):
    """With random B matrices and norms, which would otherwise be zeros and ones."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "norm" in name:
            parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


def example(number, ids, untrained=3):
    ids = np.array(ids)
    return Example(number, ids, np.where(np.arange(len(ids)) >= untrained, ids, -100))


def examples(lengths=(41, 9, 23), seed=0):
    rng = np.random.default_rng(seed)
    return [example(n, rng.integers(3, tiny.VOCABULARY, length)) for n, length in enumerate(lengths)]


def with_gradients(model, total):
    return total.item(), torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad])


def stock(model, batch):
    """Each example alone, through the unchanged model."""
    total = 0
    for _, ids, labels, *_ in batch:
        ids, labels = (torch.tensor(array, device=model.device)[None] for array in (ids, labels))
        logits = model(input_ids=ids, use_cache=False).logits
        total = total + torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")
    return with_gradients(model, total)


def fast_path(model, backend=None, dropout=None, dtype=torch.float32, parts=None):
    join_weights(model)
    path = FastPath(model, dropout or DropoutContext(0), dtype, backend or Backend("cpu"), parts)
    path.activate()
    return path


def fast(model, batch, backend=None):
    return with_gradients(model, fast_path(model, backend).summed_loss(batch, step=1))


def worst_gap(one, other):
    gaps = [float((a - b).norm() / b.norm()) for a, b in zip(one[1], other[1], strict=True)]
    return max(abs(one[0] / other[0] - 1), *gaps)


def sharing(seed, longest=30):
    """Examples whose prefixes are whole, partial or absent, in up to three groups."""
    rng = random.Random(seed)
    stems = [rng.choices(range(3, 300), k=rng.randint(5, longest)) for _ in range(rng.randint(1, 3))]
    batch = [example(0, stems[0]), example(1, stems[0])]
    for number in range(2, 7):
        stem = rng.choice(stems)
        own = rng.choices(range(3, 300), k=rng.randint(4, longest * 2 // 3))
        batch.append(example(number, stem[: rng.randint(0, len(stem))] + own))
    return batch


def adapted_family(family, dropout=0.0, **changes):
    """The published class of a family, with an adapter on its language model's linear layers."""
    model = families.model(family, **changes)
    inside = set(model.get_decoder().modules())
    # PEFT refuses the output projection of a Mamba layer.
    refused = {layer.out_proj for layer in inside if hasattr(layer, "D")} | {model.get_output_embeddings()}
    linear = (torch.nn.Linear, Conv1D)
    names = [name for name, m in model.named_modules() if type(m) in linear and m in inside - refused]
    return shaken(
        get_peft_model(model, LoraConfig(r=4, lora_alpha=12, target_modules=names, lora_dropout=dropout))
    )
