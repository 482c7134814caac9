"""The loss of a model on examples, and the groups in which examples go through it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from lorakit.data.codec import Codec
from lorakit.data.corpus import Examples
from lorakit.data.example import Example
from lorakit.model.fast_path import PACKING, FastPath
from lorakit.system.hardware import Hardware


@dataclass(frozen=True)
class MicroBatchLimit:
    """How much goes through the model at once. A single example always does."""

    tokens: int = 1024
    examples: int | None = None

    def split(self, examples: Iterable[Example], *, padded: bool) -> Iterator[list[Example]]:
        group: list[Example] = []
        total = longest = 0
        for example in examples:
            total, longest = total + len(example), max(longest, len(example))
            tokens = longest * (len(group) + 1) if padded else total
            if group and (tokens > self.tokens or len(group) == self.examples):
                yield group
                group, total, longest = [], len(example), len(example)
            group.append(example)
        if group:
            yield group


@torch.no_grad()
def token_losses(
    path: FastPath, examples: Iterable[Example], limit: MicroBatchLimit
) -> Iterator[tuple[Example, torch.Tensor]]:
    """Each example with the loss of each of its learned tokens."""
    path.model.eval()
    for group in limit.split(examples, padded=PACKING not in path.in_use):
        losses = path.loss(group).per_token.cpu().split([example.target_count for example in group])
        yield from zip(group, losses, strict=True)


def summed_loss(path: FastPath, examples: Iterable[Example], limit: MicroBatchLimit) -> float:
    return math.fsum(losses.double().sum().item() for _, losses in token_losses(path, examples, limit))


def mean_loss(model: Any, hardware: Hardware, examples: Examples) -> float:
    with closing(FastPath(model, hardware)) as path:
        return summed_loss(path, examples, MicroBatchLimit()) / examples.target_count


def byte_count(example: Example, codec: Codec) -> int:
    """The UTF-8 length of the learned text. The end-of-text token is no text."""
    ids = example.ids[1:][example.learned[1:]]
    return len(codec.decode(ids[ids != codec.end_id]).encode())
