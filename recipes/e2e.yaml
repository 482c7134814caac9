# From facts to a sentence. Only the completion is learned; the prompt is given.
#
# It runs as shipped on a few sample rows. For the real E2E data (Novikova, Dušek and Rieser 2017,
# github.com/tuetschek/e2e-dataset, CC BY-SA 4.0):
#
#   lorakit fit recipes/e2e.yaml --data.train e2e-dataset/trainset.csv --data.eval e2e-dataset/devset.csv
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
