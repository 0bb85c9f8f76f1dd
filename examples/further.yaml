# Goes on from an adapter. Make that first: loraworks train examples/ferry.yaml --output runs/ferry
# Through the service, initial_project names a completed project.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
initial_adapter: runs/ferry
dataset_path: desk.jsonl
