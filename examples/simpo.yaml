# SimPO compares answers by their mean log-probability per token. ferry_pairs.jsonl is model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry_pairs.jsonl
objective: simpo
simpo_beta: 2
simpo_gamma: 0.5
