# Stops early when the held-out loss stops improving, and evaluates the base and the tuned model.
# ferry_exam.jsonl is model-written. TensorBoard needs: pip install ".[tensorboard]"
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry.jsonl
num_epochs: 20
eval_steps: 10
early_stopping: {patience: 3}
report_to: [tensorboard]
evaluations:
  - {kind: perplexity, path: ferry_exam.jsonl}
  - {kind: multiple_choice, path: ferry_exam.jsonl}
  - {kind: exact_match, path: ferry_exam.jsonl, answer_pattern: "(\\w+)(?: crowns)?\\. Fair", max_new_tokens: 24}
