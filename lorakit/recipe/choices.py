"""The formats, objectives and metrics that a recipe can name. A new one is a class or function, and a line.

They are named, not imported, so that `--help` and a mistake in a recipe need no torch.
"""

FORMATS = {
    # `auto` asks them from the last to the first, so the more particular ones go below.
    "lines": "lorakit.data.formats:Lines",
    "text": "lorakit.data.formats:RunningText",
    "chat": "lorakit.data.chat_format:Chat",
    "pairs": "lorakit.data.formats:Pairs",
}

OBJECTIVES = {
    "sft": "lorakit.training.objectives:NextToken",
    "dpo": "lorakit.training.dpo:DirectPreference",
}
PREFERENCE_OBJECTIVES = ("dpo",)
"""Their examples have a rejected answer too. `auto` takes the first for data that has such answers."""

METRICS = {
    "exact_match": "lorakit.evaluation.metrics:exact_match",
    "f1_macro": "lorakit.evaluation.metrics:f1_macro",
    "bleu": "lorakit.evaluation.metrics:bleu",
    "bleu_uncased": "lorakit.evaluation.metrics:bleu_uncased",
    "chrf": "lorakit.evaluation.metrics:chrf",
    "rouge_l": "lorakit.evaluation.metrics:rouge_l",
    "valid_json": "lorakit.evaluation.metrics:valid_json",
}
