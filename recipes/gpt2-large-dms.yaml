# Teach gpt2-large a group chat. Each speaker's <name> becomes a token of its own.
#
#   lorakit fit recipes/gpt2-large-dms.yaml
#   lorakit generate adapters/gpt2-large-dms --prompt "<Mara> who is around on friday?"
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
  max_length: 128
tokens:
  speakers: data/DMsParsedUsernames.txt  # the names are in the first column
lora:
  rank: 8  # 24 MB on gpt2-large, and 5 MB on gpt2; rank 2 takes a quarter
train:
  epochs: 3
  batch_size: 2  # blocks in a step: few, to get enough steps out of little text. With megabytes, take 16
report:
  prompts:
    - "<Mara> who wants to come for dinner on friday?\n<Old Pete>"
    - "<Theo> how is the cat?\n<Zoë>"
    - "<Zoë> any plans for sunday?\n<Theo>"
