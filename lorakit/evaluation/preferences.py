"""How well a model tells chosen answers from rejected ones."""

from collections.abc import Iterable

import torch
from torch import Tensor


def answer_logprobs(logprobs: Iterable[Tensor]) -> Tensor:
    """From the tokens of chosen and rejected answers in turn, to a row for each pair: (chosen, rejected)."""
    return torch.stack([each.sum() for each in logprobs]).view(-1, 2)


def margins(answers: Tensor, reference: Tensor, beta: float) -> Tensor:
    """By how much each chosen answer's reward exceeds the rejected one's."""
    chosen, rejected = (beta * (answers - reference)).unbind(1)
    return chosen - rejected


def preference_measures(answers: Tensor, reference: Tensor, beta: float) -> dict[str, Tensor]:
    """A value for each pair. The first two say how the model has moved, and the last where it stands."""
    margin = margins(answers, reference, beta)
    return {
        "preference_accuracy": _wins(margin),
        "preference_margin": margin,
        "chosen_likelier": _wins(answers[:, 0] - answers[:, 1]),
    }


def _wins(lead: Tensor) -> Tensor:
    """A tie counts half, so the reference itself scores what guessing would. Rounding breaks no tie."""
    return (lead.round(decimals=5).sign() + 1) / 2
