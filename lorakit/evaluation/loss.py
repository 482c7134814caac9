"""A model's loss on held-out examples, by the objective that trains it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.data.records import Example
from lorakit.data.tokenizer import SafeTokenizer
from lorakit.model.logprobs import Batch, token_logprobs
from lorakit.model.speedups import Patches
from lorakit.results import perplexity
from lorakit.system import processes

if TYPE_CHECKING:
    from lorakit.training.objectives import Objective


def scored(
    model: nn.Module, patches: Patches, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Sequence[Tensor]]]:
    """Each batch with its examples' token log-probabilities."""
    model.eval()
    for batch in batches:
        with torch.no_grad(), patches.applied():
            logprobs = token_logprobs(model, batch, patches.head)
        yield batch, logprobs


def held_out_means(
    model: nn.Module, patches: Patches, objective: "Objective", batches: Iterable[Batch]
) -> dict[str, float]:
    """Over all processes' batches: the loss, the perplexity, and whatever else the objective measures."""
    own = []
    for batch, logprobs in scored(model, patches, batches):
        measures = objective.measures(logprobs, batch)
        sums = {name: (values.sum().item(), len(values)) for name, values in measures.items()}
        own.append({"loss": (objective.loss(logprobs, batch).tolist(), objective.count(batch)), **sums})
    every = [sums for part in processes.gather(own) for sums in part]
    totals = {name: np.sum([sums[name] for sums in every], axis=0) for name in every[0]}
    means = {name: float(np.sum(total / count)) for name, (total, count) in totals.items()}
    return {"loss": means.pop("loss"), "perplexity": perplexity(means.pop("cross_entropy")), **means}


def byte_count(example: Example, tokenizer: SafeTokenizer) -> int:
    """The UTF-8 length of the learned text. The end-of-text token is no text."""
    ids = example["input_ids"][1:][example["loss_mask"][1:]]
    return len(tokenizer.decode(ids[ids != tokenizer.end_id]).encode())
