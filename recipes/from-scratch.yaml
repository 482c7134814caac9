# A new, small GPT-2 that knows nothing but your lines. It needs many thousands of them to write sense.
#
#   lorakit fit recipes/from-scratch.yaml --data.train my-lines.txt
#   lorakit generate adapters/from-scratch
model:
  name: openai-community/gpt2  # only its tokenizer is used
scratch:  # GPT-2 small is 12 layers, width 768, 12 heads
  layers: 4
  width: 256
  heads: 4
  context: 1024
data:
  train: data/sayings.txt
  format: lines
  max_length: 1024
train:
  method: scratch  # writes an ordinary model folder, not an adapter
  epochs: 5
  batch_size: 8
  save_epochs: 1  # each epoch ends with its mean loss and a checkpoint
  keep_checkpoints: 5
report:
  parameters: false  # true shows a table of every parameter
