"""Step time and peak memory of the fast path against the plain path, for hybrid models and an encoder.

python -m benchmarks.versus_plain DATA [qwen3_5] [lfm2] [bert]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import runs
from benchmarks.workloads import workloads

ENCODER = "google-bert/bert-base-uncased"
# Qwen3.5-0.8B and LFM2-350M, made narrower and shallower until they have about 135M parameters.
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 20,  # three with linear attention, then one with full attention
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "lfm2": {
        "model_type": "lfm2",
        "hidden_size": 640,
        "intermediate_size": 2688,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],  # the other layers have a short convolution
        "num_attention_heads": 10,
        "num_key_value_heads": 5,
    },
}


def save_hybrid(name: str, folder: str) -> None:
    """Save a model with random weights and the tokenizer of SmolLM2."""
    tokenizer = AutoTokenizer.from_pretrained(runs.MODEL)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**HYBRIDS[name], **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def encoder_job(data: Path) -> dict[str, Any]:
    return {
        "base_model": ENCODER,
        "dataset_path": str(data.absolute() / "banking77/train.csv"),
        "heads": [{"name": "intent", "kind": "classification", "column": "category"}],
        "eval_fraction": 0,
        "batch_size": 32,
        "learning_rate": 2e-4,
        "max_steps": 10,
    }


def compare(spec: dict[str, Any]) -> None:
    """The plain path gets the fast path's allocator settings, so that only the parts differ."""
    fast, plain = runs.ours(spec), runs.ours(spec | {"fast_path": False}, **runs.OUR_ALLOCATOR)
    runs.print_table({"fast path": fast, "plain path": plain})
    print(f"{fast.report['total_parameters']:,} parameters. {fast.report['fast_path']}")
    for plan in (fast.report["plan"], plain.report["plan"]):
        print({name: plan[name] for name in ("mixed_precision", "micro_batch_tokens", "checkpointed_layers")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with gsm8k/ and banking77/")
    parser.add_argument("which", nargs="*")
    arguments = parser.parse_args()
    for name in arguments.which or [*HYBRIDS, "bert"]:
        print(f"\n{name}", flush=True)
        if name == "bert":
            compare(encoder_job(arguments.data))
            continue
        with tempfile.TemporaryDirectory() as folder:
            save_hybrid(name, folder)
            compare(workloads(arguments.data)["gsm8k"] | {"base_model": folder, "max_steps": 4})


if __name__ == "__main__":
    main()
