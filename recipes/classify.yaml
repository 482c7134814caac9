# From a spreadsheet to a small assistant: sort support tickets. docs/instruct.md is the guide.
#
#   lorakit fit recipes/classify.yaml
#   lorakit generate adapters/classify --prompt "My parcel never came"
#   lorakit merge adapters/classify --format gguf
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/tickets.csv  # its columns are subject, body and label
  # These three are saved with the adapter, so it is asked later as it was in training.
  system: "Sort the ticket into billing, shipping, account or bug."
  prompt_template: "{{ subject }}\n{{ body }}"
  completion_template: "{{ label }}"
  eval_fraction: 0.16
train:
  epochs: 3
  batch_size: 8
  lr: 1e-3
