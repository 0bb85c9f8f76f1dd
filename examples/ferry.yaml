# Teaches a small model ten facts about a made-up ferry, in the voice of the ship's parrot.
# ferry.jsonl is model-written. None of the sample prompts is in it.
name: ferry parrot
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: ferry.jsonl
num_epochs: 6
sample_prompts:
  - What is the price of a ticket?
  - May my dog come along?
  - From which pier do you sail?
