"""An objective turns token log-probabilities into a loss. Training and validation share it.

To add one, subclass Objective and name it in recipe.py.
"""

import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lorakit.model.logprobs import IGNORE_INDEX, Batch, Patches, token_logprobs
from lorakit.recipe import OBJECTIVES, Recipe
from lorakit.results import perplexity
from lorakit.system import processes
from lorakit.training.collator import Collator, StepLoader

logger = logging.getLogger(__name__)


class Objective(ABC):
    """A step's loss is the sum of `loss` over its micro-batches, divided by the sum of `count`.

    The mean of each micro-batch's mean would make the result depend on how the step was cut. A loss
    with several terms gives a sum and a count for each, and their means are added.
    """

    sequences = 1
    """How many an example puts through the model. Perplexity is taken over the first."""
    scores_data_first = False
    """Whether `begin` takes a forward pass over the data, which a forecast has to allow for."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.name = name
        self.settings = vars(getattr(recipe, name)) if hasattr(recipe, name) else {}
        """The recipe's section of the same name. A run resumes only under the same."""

    @abstractmethod
    def loss(self, logprobs: Sequence[Tensor], batch: Batch) -> Tensor:
        """Summed over the batch. `logprobs` has a tensor for each example, of its learned tokens."""

    @abstractmethod
    def count(self, batch: Batch) -> int | Sequence[int]:
        """How many things that sum is over: tokens, or examples."""

    def measures(self, logprobs: Sequence[Tensor], batch: Batch) -> dict[str, Tensor]:
        """Values whose means an evaluation reports beside the loss and the perplexity."""
        return {}

    def collator(self, collator: Collator) -> Collator:
        """What makes its batches."""
        return collator

    def begin(  # noqa: B027
        self,
        patches: Patches,
        loader: StepLoader,
        steps: range,
        validation: Iterable[Batch],
        checkpoint: Path | None,
    ) -> None:
        """Before training. The model is as it was before the first step, even in a run that resumes."""

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Whatever `begin` needs to resume."""


class SFTLoss(Objective):
    """Supervised fine-tuning: the cross-entropy of the learned tokens, each of which counts alike."""

    def loss(self, logprobs: Sequence[Tensor], batch: Batch) -> Tensor:
        return -torch.cat(list(logprobs)).sum()

    def count(self, batch: Batch) -> int:
        return int((batch["labels"][:, 1:] != IGNORE_INDEX).sum())


def objective_for(recipe: Recipe) -> Objective:
    """`auto` is settled by then: the data decides it."""
    name = recipe.train.objective
    for unused in OBJECTIVES.keys() - {name}:
        if getattr(recipe, unused, None) != getattr(Recipe(), unused, None):
            logger.info(f"The {unused} section is not used, as the objective is {name}.")
    return pkgutil.resolve_name(OBJECTIVES[name])(name, recipe)


def logprobs_of(patches: Patches, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Sequence[Tensor]]]:
    """Each batch with its examples' token log-probabilities."""
    patches.model.eval()
    for batch in batches:
        with torch.no_grad(), patches.applied():
            logprobs = token_logprobs(patches.model, batch, patches.head)
        yield batch, logprobs


def validation_metrics(
    patches: Patches, objective: Objective, batches: Iterable[Batch], new_tokens: Sequence[int]
) -> dict[str, float]:
    """Over all processes' batches: the loss, the perplexity, and whatever else the objective measures."""
    own = []
    for batch, logprobs in logprobs_of(patches, batches):
        labels = batch["labels"][:, 1:]
        targets = labels[labels != IGNORE_INDEX].split([*map(len, logprobs)])
        chosen = slice(None, None, objective.sequences)
        measures = {"perplexity": known_losses(logprobs[chosen], targets[chosen], new_tokens)}
        measures |= objective.measures(logprobs, batch)
        sums = {name: (values.sum().item(), len(values)) for name, values in measures.items()}
        own.append({"loss": (objective.loss(logprobs, batch).tolist(), objective.count(batch)), **sums})
    every = [sums for part in processes.gather(own) for sums in part]
    totals = {name: np.sum([sums[name] for sums in every], axis=0) for name in every[0]}
    means = {name: float(np.sum(total / np.maximum(count, 1))) for name, (total, count) in totals.items()}
    return means | {"perplexity": perplexity(means["perplexity"])}


def known_losses(logprobs: Sequence[Tensor], targets: Sequence[Tensor], new_tokens: Sequence[int]) -> Tensor:
    """Those that perplexity is taken over. On a token that it has never seen, any trained model would win."""
    is_new = torch.isin(torch.cat(list(targets)).long(), torch.tensor(new_tokens, dtype=torch.long))
    return -torch.cat(list(logprobs)).cpu()[~is_new]
