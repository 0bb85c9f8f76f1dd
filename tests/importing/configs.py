"""Configs as the users of each trainer write them, with small data beside them."""

import json
import random

from tests.support import tiny

AXOLOTL = """
base_model: {model}
model_type: LlamaForCausalLM
load_in_8bit: false
adapter: lora
lora_model_dir:
lora_r: 4
lora_alpha: 8
lora_target_linear: true
output_dir: ./outputs
sequence_len: 256
micro_batch_size: 2
gradient_accumulation_steps: 3
optimizer: adamw_torch
lr_scheduler: constant
learning_rate: 3e-4
bf16: false
flash_attention: true
special_tokens: {pad_token: <pad>}
"""
CHAT = """
datasets:
  - path: data/chat.jsonl
    type: chat_template
    field_messages: conversations
    message_property_mappings: {role: from, content: value}
    roles: {user: [guest], assistant: [desk]}
"""
ALPACA = "datasets: [{path: data/alpaca.jsonl, type: alpaca}]\n"
DPO = "rl: dpo\nrl_beta: 0.2\ndatasets: [{path: data/pairs.jsonl, type: chatml.intel}]\n"

LLAMAFACTORY = """
model_name_or_path: {model}
trust_remote_code: true
finetuning_type: lora
lora_rank: 4
lora_target: all
template: chatml
cutoff_len: 256
output_dir: saves/lora
per_device_train_batch_size: 2
gradient_accumulation_steps: 3
learning_rate: 3.0e-4
num_train_epochs: 1.0
lr_scheduler_type: constant
bf16: false
report_to: none
"""
DATASET_INFO = {
    "alpaca": {"file_name": "alpaca.jsonl"},
    "chat": {
        "file_name": "chat.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations"},
        "tags": {"role_tag": "from", "content_tag": "value", "user_tag": "guest", "assistant_tag": "desk"},
    },
    "seen": {
        "file_name": "seen.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "scans"},
        "tags": {"role_tag": "role", "content_tag": "content"},
    },
    "votes": {
        "file_name": "votes.jsonl",
        "columns": {"prompt": "question", "response": "completion", "kto_tag": "liked"},
    },
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "question", "chosen": "chosen", "rejected": "rejected"},
    },
}
_random = random.Random(0)
PAIRS = [(tiny.sentence(_random).strip(), tiny.sentence(_random).strip()) for _ in range(12)]


def save(folder, config, model):
    """Write a config into a project's `configs/`, and the data into its `data/`."""
    for name in ("configs", "data"):
        (folder / name).mkdir(exist_ok=True)
    rows = {
        "alpaca": [{"instruction": q, "input": "", "output": a} for q, a in PAIRS],
        "chat": [
            {"conversations": [{"from": "guest", "value": q}, {"from": "desk", "value": a}]} for q, a in PAIRS
        ],
        "votes": [{"question": q, "completion": a, "liked": n % 2 == 0} for n, (q, a) in enumerate(PAIRS)],
        "pairs": [{"question": q, "chosen": a, "rejected": "no"} for q, a in PAIRS],
    }
    for name, each in rows.items():
        tiny.write_jsonl(folder / "data" / f"{name}.jsonl", each)
    (folder / "data/dataset_info.json").write_text(json.dumps(DATASET_INFO))
    (path := folder / "configs/job.yaml").write_text(config.replace("{model}", str(model)))
    return path
