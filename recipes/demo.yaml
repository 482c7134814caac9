# `make demo`: the direct-message recipe, on a model that two cores train in minutes.
extends: gpt2-large-dms.yaml
model:
  name: distilbert/distilgpt2
  quantize: none
data:
  max_length: 128
train:
  epochs: 6
  batch_size: 2  # the sample is small, and small steps get more updates out of it
  save_epochs: 2
report:
  prompts:
    - "<Mara> who wants to come for dinner on friday?\n<Old Pete>"
    - "<Theo> how is the cat?\n<Zoë>"
    - "<Zoë> any plans for sunday?\n<Theo>"
