"""Which examples make up each step, and how a step is cut into micro-batches for gradient accumulation."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lorakit.data.dataset import Split
from lorakit.data.records import Example, sides
from lorakit.model.logprobs import Batch, common_length
from lorakit.model.speedups import SAMPLE_SIZE
from lorakit.system import processes
from lorakit.training.collator import PackingCollator, PaddingCollator

Collator = Callable[[list[Any]], Batch]


def collator_for(tokenizer: PreTrainedTokenizerBase, *, packs: bool) -> Collator:
    return PackingCollator(tokenizer) if packs else PaddingCollator(tokenizer)


def parity_sample(split: Split) -> list[Any]:
    """The ids of the longest examples, for `choose_speedups`."""
    longest_first = np.argsort(-split.lengths, kind="stable")
    return [split.dataset[int(index)]["input_ids"] for index in longest_first[:SAMPLE_SIZE]]


@dataclass(frozen=True)
class MicroBatchSize:
    """How much goes through the model at once. A single example always does, both sides of a pair too."""

    tokens: int = 1024
    examples: int | None = None
    shares_prompts: bool = False
    """Whether tokens count once that neighbours both begin with, and do not learn."""

    def collate(self, examples: Iterable[Example], collator: Collator) -> Iterator[Batch]:
        group: list[Example] = []
        lengths: list[int] = []
        for example in examples:
            own = [len(side["input_ids"]) for side in sides(example)]
            lengths += [own[0] - self._repeated(example, group), *own[1:]]
            tokens = sum(lengths) if getattr(collator, "packs", False) else max(lengths) * len(lengths)
            if group and (tokens > self.tokens or len(group) == self.examples):
                yield collator(group)
                group, lengths = [], own
            group.append(example)
        if group:
            yield collator(group)

    def _repeated(self, example: Example, group: list[Example]) -> int:
        if not (self.shares_prompts and group):
            return 0
        prompt = example["input_ids"][: np.argmax(example["loss_mask"])]
        return common_length(prompt[:-1], group[-1]["input_ids"][:-1])


@dataclass(frozen=True)
class BatchSampler:
    """A step's examples depend on the seed and the step's number alone, not on devices or restarts."""

    size: int
    batch_size: int
    seed: int

    def __len__(self) -> int:
        """The steps in an epoch. The last may be short."""
        return math.ceil(self.size / self.batch_size)

    def indices(self, step: int) -> NDArray[np.int64]:
        epoch, place = divmod(step, len(self))
        return _shuffled(self.size, self.seed, epoch)[place * self.batch_size :][: self.batch_size]


@dataclass
class StepLoader:
    """Gives this process's micro-batches for each optimizer step."""

    split: Split
    sampler: BatchSampler
    micro_batch_size: MicroBatchSize
    collator: Collator

    def __len__(self) -> int:
        return len(self.sampler)

    def micro_batches(self, step: int) -> list[Batch]:
        """In distributed training there may be none, in an epoch's last step."""
        longest_first = sorted(self.sampler.indices(step), key=self.split.lengths.__getitem__, reverse=True)
        # Dealt out like cards from a sorted pack, so every process gets about as many tokens.
        share = longest_first[processes.rank() :: processes.count()]
        return list(self.micro_batch_size.collate((self.split.dataset[int(i)] for i in share), self.collator))

    def spare(self) -> list[Batch]:
        """For a process that has no micro-batch, and needs one."""
        return [self.collator([self.split.dataset[int(self.sampler.indices(0)[0])]])]

    def token_count(self, step: int) -> int:
        return int(self.split.lengths[self.sampler.indices(step)].sum())


@lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)
