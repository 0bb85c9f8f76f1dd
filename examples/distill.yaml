# The student learns a larger model's next-token distributions on the data's answers, which are model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: HuggingFaceTB/SmolLM2-360M-Instruct
dataset_path: desk.jsonl
