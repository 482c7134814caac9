"""The learning rate over a run."""

import math

from lorakit.recipe.keys import TrainSection


def lr_factor(train: TrainSection, total_steps: int, step: int) -> float:
    """The share of the peak rate for the update after `step` steps. No update gets zero: all data counts."""
    warmup_steps = math.ceil(train.warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    done = (step - warmup_steps) / max(1, total_steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
