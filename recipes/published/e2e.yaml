# Restaurant descriptions, as in the LoRA paper. The data is by Novikova, Dušek and Rieser 2017, CC BY-SA 4.0.
#
#   git clone https://github.com/tuetschek/e2e-dataset data/e2e
#   lorakit fit recipes/published/e2e.yaml
#   lorakit eval adapters/e2e --data data/e2e/testset_w_refs.csv --metrics bleu_uncased --base false --quantize int8 --num_beams 10 --length_penalty 0.9 --no_repeat_ngram_size 4
model:
  name: openai-community/gpt2  # the paper's is openai-community/gpt2-medium
data:
  train: ../../data/e2e/trainset.csv
train:
  max_minutes: 15
