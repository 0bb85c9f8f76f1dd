# A token of its own for the parrot's cry. The norms are trained whole, at a rate of their own.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry.jsonl
new_tokens: ["Squawk!"]
modules_to_save: [norm]
modules_learning_rate: 1e-3
