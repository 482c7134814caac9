# Spoken requests, and their function calls. The data is by Coucke and others 2018, CC0, in JointBERT's splits.
#
#   git clone https://github.com/monologg/JointBERT data/JointBERT
#   python scripts/snips.py data/JointBERT/data/snips data/snips
#   lorakit fit recipes/published/snips.yaml
#   lorakit eval adapters/snips --data data/snips/test.jsonl --base false
data:
  train: ../../data/snips/train.jsonl
train:
  max_minutes: 20
