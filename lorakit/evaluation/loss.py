"""A model's loss on held-out examples, by the objective that trains it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.data.records import Example
from lorakit.data.tokenizer import SafeTokenizer
from lorakit.model.logprobs import Batch, token_logprobs
from lorakit.model.patches import Patches
from lorakit.results import perplexity

if TYPE_CHECKING:
    from lorakit.training.objectives import Objective


class LossSums(NamedTuple):
    """Sums, so that those of several processes add up."""

    loss: float = 0
    units: float = 0
    """What the objective counts."""
    cross_entropy: float = 0
    tokens: float = 0

    @property
    def mean_loss(self) -> float:
        return self.loss / self.units

    @property
    def perplexity(self) -> float:
        """Of the learned tokens, whatever the objective is."""
        return perplexity(self.cross_entropy / self.tokens)


def scored(
    model: nn.Module, patches: Patches, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Sequence[Tensor]]]:
    """Each batch with its examples' token log-probabilities."""
    model.eval()
    for batch in batches:
        with torch.no_grad(), patches.applied():
            logprobs = token_logprobs(model, batch, patches.head)
        yield batch, logprobs


def sum_losses(
    model: nn.Module, patches: Patches, objective: "Objective", batches: Iterable[Batch]
) -> LossSums:
    totals = torch.zeros(len(LossSums()), dtype=torch.float64)
    for batch, logprobs in scored(model, patches, batches):
        tokens = torch.cat(list(logprobs))
        sums = (
            objective.loss(logprobs, batch).item(),
            objective.count(batch),
            -tokens.sum().item(),
            len(tokens),
        )
        totals += totals.new_tensor(sums)
    return LossSums(*totals.tolist())


def byte_count(example: Example, tokenizer: SafeTokenizer) -> int:
    """The UTF-8 length of the learned text. The end-of-text token is no text."""
    ids = example["input_ids"][1:][example["loss_mask"][1:]]
    return len(tokenizer.decode(ids[ids != tokenizer.end_id]).encode())
