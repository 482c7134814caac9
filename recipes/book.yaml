# One large text on a machine with little memory. It is tokenized once, into a cache that is read from disk.
#
#   lorakit preview recipes/book.yaml --data.train my-book.txt   # prepares it, and shows the cache's size
#   lorakit fit recipes/book.yaml --data.train my-book.txt
#   lorakit fit recipes/book.yaml --data.train my-book.txt --train.epochs 6   # later: two epochs more
model:
  name: openai-community/gpt2
data:
  train: data/lighthouse.txt
  format: text
  max_length: 128  # this suits the sample; for a whole book, take 256
  eval_fraction: 0.1  # held out in one piece
train:
  epochs: 4
  micro_batch_size: 1  # a block at a time, for the least memory; the result is the same
  save_epochs: 2  # a snapshot, which `generate` and `merge` take like any adapter
  keep_checkpoints: 10
report:
  prompts: ["In the morning"]  # continued at every snapshot
  sample_tokens: 60
