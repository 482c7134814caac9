# From facts to a sentence. Only the completion is learned; the prompt is given.
#
# It runs on a few sample rows. published/e2e.yaml is for the real E2E data.
#
#   lorakit fit recipes/e2e.yaml
#   lorakit generate adapters/e2e --prompt "name[The Heron], eatType[pub], food[Italian]"
model:
  name: openai-community/gpt2
data:
  train: data/restaurants.csv
  format: pairs
  prompt_column: mr
  completion_column: ref
  eval_fraction: 0.1  # rows that share a prompt stay on one side
train:
  epochs: 5
  batch_size: 8
