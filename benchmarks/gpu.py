"""loraworks against transformers with PEFT, and TRL and Unsloth where installed, on one GPU.

    python -m benchmarks.gpu [1b] [8b]

It needs no network: the models have random weights, in Llama's sizes, and the examples are random
tokens, in the lengths of the CPU benchmark's. `--device cpu tiny` tries the script itself out.
"""

import argparse
import importlib.util
import json
import random
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks import runs

_NAMES = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]
SIZES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "8b": (4096, 14_336, 32, 32, 8, 128_256),
}
# Examples in a step, their shared tokens, the range of their own, and the share of those that is trained.
WORK = {
    "chat": (8, 24, 90, 260, 0.6),
    "shared prompt": (8, 560, 15, 35, 0.3),
    "long blocks": (2, 0, 2048, 2048, 1),
}


def save_model(folder: Path, size: str, device: str) -> None:
    config = LlamaConfig(**dict(zip(_NAMES, SIZES[size], strict=True)), max_position_embeddings=8192)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="<pad>").save_pretrained(
        folder
    )
    torch.cuda.empty_cache()


def write_examples(path: Path, count: int, work: str, vocabulary: int) -> None:
    chance, (_, shared, least, most, trained) = random.Random(0), WORK[work]
    prefix = chance.choices(range(5, vocabulary), k=shared)
    with path.open("w") as file:
        for _ in range(count):
            ids = prefix + chance.choices(range(5, vocabulary), k=(own := chance.randint(least, most)))
            start = len(ids) - int(own * trained)
            print(json.dumps({"input_ids": ids, "labels": [-100] * start + ids[start:]}), file=file)


def fastest_that_fits(job: dict[str, Any]) -> runs.Run:
    """The largest batch that fits is a peer's fastest on a GPU."""
    at_once = job["per_step"]
    while at_once > 1:
        with suppress(runs.Failed):
            return runs.peer(job | {"at_once": at_once})
        at_once //= 2
    return runs.peer(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["1b", "8b"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--work", choices=WORK, action="append")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            model, data = Path(scratch, "model"), Path(scratch, "examples.jsonl")
            save_model(model, size, arguments.device)
            for work in arguments.work or WORK:
                write_examples(data, WORK[work][0] * arguments.steps, work, SIZES[size][-1])
                spec: dict[str, Any] = {
                    "base_model": str(model),
                    "dataset_path": str(data),
                    "device": arguments.device,
                }
                spec |= {
                    "batch_size": WORK[work][0],
                    "max_steps": arguments.steps,
                    "shuffle": False,
                    "eval_fraction": 0,
                }
                results = {
                    "loraworks": runs.ours(spec),
                    "loraworks, compiled": runs.ours(spec | {"compile": True}),
                }
                for trainer in filter(importlib.util.find_spec, ("peft", "trl", "unsloth")):
                    try:
                        results[trainer] = fastest_that_fits(runs.same_job(spec, trainer))
                    except runs.Failed as failure:
                        print(f"{trainer} failed: {failure}")
                print(f"\n{size}, {work}")
                runs.print_table(results)


if __name__ == "__main__":
    main()
