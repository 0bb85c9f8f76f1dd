# ORPO imitates the chosen answers and learns to prefer them in one run. ferry_pairs.jsonl is model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry_pairs.jsonl
objective: orpo
orpo_beta: 0.1
