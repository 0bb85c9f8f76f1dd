# Reinforcement learning: the model answers each prompt 8 times, and a grader checks each answer's last number.
# timetables.jsonl has prompts and their right numbers, and no written answers. benchmarks/timetables.py made it.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: timetables.jsonl
grader: {type: number, reference: "{{item.answer}}"}
max_completion_tokens: 20
max_steps: 40
eval_fraction: 0.15
sample_prompts:
  - |-
    The ferry to Oban takes 45 minutes and costs 30 crowns. The ferry to Barra takes 95 minutes and costs 64 crowns.
    How many minutes does the ferry to Barra take? Answer in one sentence.
