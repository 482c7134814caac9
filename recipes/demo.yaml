# `python run.py demo`: the direct-message recipe, on a model that two cores train in minutes.
extends: gpt2-large-dms.yaml
model:
  name: distilbert/distilgpt2
  quantize: auto
train:
  epochs: 2
  batch_size: 1
