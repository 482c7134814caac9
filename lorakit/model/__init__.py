"""Base models, LoRA and added tokens. Knows nothing of data sets or the Trainer."""
