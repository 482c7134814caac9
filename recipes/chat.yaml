# A group chat, straight from a messenger's export. docs/chat.md is the guide.
#
#   lorakit preview recipes/chat.yaml --data.train "WhatsApp Chat.zip"
#   lorakit fit recipes/chat.yaml --data.train "WhatsApp Chat.zip"
#   lorakit chat adapters/chat
#   lorakit share adapters/chat
model:
  name: distilbert/distilgpt2  # openai-community/gpt2 is better, and slower
data:
  train: data/whatsapp-chat.txt  # a file, folder or zip; the app is recognised by the content
  format: chat
  max_length: 128  # conversations are cut between messages to fit
  eval_fraction: 0.1  # the latest conversations are held out
chat:
  rename: []  # such as ["Gus = Grandpa"]; people who get the same name are merged
  leave_out: []  # people whose messages are dropped
  learn: []  # people whose messages are learned; empty is everyone
  scrub: true  # replace phone numbers, e-mail addresses, card numbers and the words below
  private_words: []  # such as a street or a surname
train:
  epochs: 4
  batch_size: 2  # this suits the sample; for thousands of messages, try 16
