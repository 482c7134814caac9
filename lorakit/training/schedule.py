"""The learning rate over a run."""

import math
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState, TrainingArguments

from lorakit.recipe import TrainSection


def lr_factor(train: TrainSection, total_steps: int, step: int) -> float:
    """The share of the peak rate for the update after `step` steps. No update gets zero: all data counts."""
    warmup_steps = math.ceil(train.warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    done = (step - warmup_steps) / max(1, total_steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]


def lr_scheduler(optimizer: Any, train: TrainSection, total_steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    # A plain function, because LambdaLR would save a callable object's attributes in the checkpoint.
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(train, total_steps, step))


class ResumeSchedule(TrainerCallback):
    """A checkpoint's rate is that of its own schedule: zero, if a finished run is being lengthened."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any) -> None:
        if state.global_step:
            parts["lr_scheduler"].last_epoch -= 1
            parts["lr_scheduler"].step()
