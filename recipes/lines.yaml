# One example a line: jokes, titles, slogans. The model learns to write one and stop.
#
#   lorakit fit recipes/lines.yaml --data.train my-lines.txt
#   lorakit generate adapters/lines
model:
  name: openai-community/gpt2
data:
  train: data/sayings.txt
  format: lines
  max_length: 512  # a longer line is split, and counted
  eval_fraction: 0.1
tokens:
  add: ["[PAD]"]  # for other code that wants one; lorakit itself trains without padding
train:
  epochs: 5
  batch_size: 64
  eval_steps: 4  # these suit the sample; for thousands of lines, try 100
  save_steps: 4
  save_epochs: null  # by steps only
  keep_checkpoints: 3
  keep_best: true  # the checkpoint with the lowest held-out loss becomes the adapter
