# A vision-language model learns to read one field of a form. First draw the forms:
#   python examples/forms.py
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
dataset_path: forms/train.csv # with the columns image, question and answer
max_image_pixels: 262144 # one tile of 512 by 512, where the model's default is up to 17
evaluations:
  - {kind: exact_match, path: forms/test.csv, max_new_tokens: 24}
