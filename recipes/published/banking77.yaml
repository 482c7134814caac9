# A bank's customers' questions, and their 77 intents. The data is by Casanueva and others 2020, CC BY 4.0.
#
#   git clone https://github.com/PolyAI-LDN/task-specific-datasets data/polyai
#   lorakit fit recipes/published/banking77.yaml
#   lorakit eval adapters/banking77 --data data/polyai/banking_data/test.csv --base false
data:
  train: ../../data/polyai/banking_data/train.csv
train:
  max_minutes: 15
