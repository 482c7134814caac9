"""Which examples make up each step. That depends on the seed alone, not on devices or restarts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from lorakit.data.corpus import Examples
from lorakit.data.example import Example
from lorakit.system.processes import Processes


class Step(TypedDict):
    examples: list[Example]
    """This process's share, longest first. It can be empty in an epoch's last step."""
    target_count: int
    """Learned tokens, over all processes."""


@dataclass
class Steps:
    """The Trainer's data loader. An item is a whole optimizer step; an epoch's last may be short."""

    examples: Examples
    batch_size: int
    seed: int
    processes: Processes
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size)

    def __iter__(self) -> Iterator[Step]:
        first = self.epoch * len(self)
        return map(self.collate, range(first + self.skipped, first + len(self)))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def skipping(self, count: int) -> "Steps":
        return replace(self, skipped=count)

    def collate(self, step: int) -> Step:
        examples = sorted((self.examples[int(index)] for index in self._indices(step)), key=len, reverse=True)
        # Dealt out like cards from a sorted pack, so every process gets about as many tokens.
        share = examples[self.processes.rank :: self.processes.count]
        return Step(examples=share, target_count=sum(example.target_count for example in examples))

    def token_count(self, step: int) -> int:
        return int(self.examples.lengths[self._indices(step)].sum())

    def _indices(self, step: int) -> NDArray[np.int64]:
        epoch, place = divmod(step, len(self))
        return _order(len(self.examples), self.seed, epoch)[place * self.batch_size :][: self.batch_size]


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
