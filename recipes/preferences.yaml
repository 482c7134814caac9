# Teaches a chat model which of two replies is better, by DPO: one that helps, not one that brushes off.
# The column `rejected` is what chooses DPO. To refine an adapter of your own, name its folder as the model.
#
#   lorakit fit recipes/preferences.yaml
#   lorakit generate adapters/preferences --prompt "My gloves have split."
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/replies.csv
  system: You work in a shop.
  eval_fraction: 0.25
train:
  epochs: 2
  batch_size: 8
dpo:
  beta: 0.1
