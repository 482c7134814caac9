# A writer of prompts for image models, from a data set on the Hub. The plan shows the longest example.
#
#   lorakit fit recipes/sd-prompts.yaml
#   lorakit generate adapters/sd-prompts --prompt "a portrait of"
#
# For a table of your own with a Prompt column, add --data.train prompts.tsv
model:
  name: openai-community/gpt2
data:
  train: Gustavosta/Stable-Diffusion-Prompts
  format: lines
  text_column: Prompt
  eval_fraction: 0.02
train:
  epochs: 1
  batch_size: 16
  eval_steps: 500
report:
  prompts: ["a portrait of", "a city"]
