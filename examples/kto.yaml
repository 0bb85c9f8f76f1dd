# Answers with a true-or-false label are trained with KTO. ferry_votes.jsonl is model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry_votes.jsonl
kto_beta: 0.1
