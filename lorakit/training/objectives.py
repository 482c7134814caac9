"""An objective turns token log-probabilities into a loss. Training and evaluation share it.

To add one, subclass Objective and name it in recipe/choices.py.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lorakit.model.logprobs import IGNORED, Batch
from lorakit.recipe.choices import OBJECTIVES
from lorakit.recipe.keys import Recipe


class Objective(ABC):
    """A step's loss is the sum of `loss` over its micro-batches, divided by the sum of `count`.

    The mean of each micro-batch's mean would make the result depend on how the step was cut.
    """

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.name = name

    @abstractmethod
    def loss(self, logprobs: Sequence[Tensor], batch: Batch) -> Tensor:
        """Summed over the batch. `logprobs` has a tensor for each example, of its learned tokens."""

    @abstractmethod
    def count(self, batch: Batch) -> int:
        """How many things that sum is over: tokens, or examples."""


class NextToken(Objective):
    """Supervised fine-tuning: the cross-entropy of the learned tokens, each of which counts alike."""

    def loss(self, logprobs: Sequence[Tensor], batch: Batch) -> Tensor:
        return -torch.cat(list(logprobs)).sum()

    def count(self, batch: Batch) -> int:
        return int((batch["labels"][:, 1:] != IGNORED).sum())


def objective_for(recipe: Recipe) -> Objective:
    name = "sft" if recipe.train.objective == "auto" else recipe.train.objective
    return pkgutil.resolve_name(OBJECTIVES[name])(name, recipe)
