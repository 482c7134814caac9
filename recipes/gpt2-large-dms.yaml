# Teach gpt2-large a group chat. Each speaker's <name> becomes a token of its own.
#
#   lorakit fit recipes/gpt2-large-dms.yaml
#   lorakit generate adapters/gpt2-large-dms --prompt "<Mara>"
#   lorakit merge adapters/gpt2-large-dms
#
# Held-out perplexity, before and after, is printed and written to adapters/gpt2-large-dms/run/results.json.
model:
  name: openai-community/gpt2-large  # a 3 GB download; add --model.name openai-community/gpt2 for a quick try
  quantize: int8
data:
  # Paths are relative to this file. Put your own messages here, one a line: <name> what they wrote
  train: data/DMsParsedTrain.txt
  eval: data/DMsParsedTest.txt
  format: text  # one running text, so that the model learns who answers what
  max_length: 256
tokens:
  speakers: data/DMsParsedUsernames.txt  # the names are in the first column
lora:
  rank: 8  # 24 MB on gpt2-large, and 5 MB on gpt2; rank 2 takes a quarter
train:
  epochs: 3
  batch_size: 16  # blocks in a step; as many as fit in memory are computed at once
