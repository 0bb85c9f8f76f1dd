# The base in 4 bits (NF4), with an adapter on top.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry.jsonl
quantization: 4bit
