"""From examples to tensors: which make up a step, how it is cut into micro-batches, and their layout.

Both collators take dicts with `input_ids` and `loss_mask`, and give what a stock causal language model takes,
so they also work in a stock Trainer. `labels` are the ids that are learned, and -100 elsewhere. They are not
shifted: whoever takes the loss does that.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from lorakit.data.dataset import Split
from lorakit.data.records import Example, sides
from lorakit.errors import UserError
from lorakit.model import SAMPLE_SIZE
from lorakit.model.logprobs import IGNORE_INDEX, Batch, common_length
from lorakit.system import processes

Collator = Callable[[list[Any]], Batch]


@dataclass(frozen=True)
class PaddingCollator:
    """A row for each example, padded on the right. It suits every model.

    input_ids       a b c d      labels  . . c d      attention_mask  1 1 1 1
                    e f _ _              . f . .                      1 1 0 0
    """

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        ids, labels = _ids_and_labels(examples)
        # Padding is known by its place, never by its id, so a real end token is still learned.
        pad_id = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id or 0
        return {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX),
        }


@dataclass(frozen=True)
class PackingCollator:
    """All examples end to end in one row, so no time is spent on padding.

    input_ids  a b c d e f      labels  . . c d . f      position_ids  0 1 2 3 0 1

    The positions start again with each example, and that alone tells attention where to stop. It suits models
    that read them so, such as GPT-2, GPT-NeoX, Llama and Qwen. With others, use PaddingCollator.
    """

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        ids, labels = _ids_and_labels(examples)
        return {
            "input_ids": torch.cat(ids)[None],
            "position_ids": torch.cat([torch.arange(len(row)) for row in ids])[None],
            "labels": torch.cat(labels)[None],
            # With a cache or an attention mask, transformers lets the examples attend to each other.
            "use_cache": False,
        }


def _ids_and_labels(examples: Sequence[Mapping[str, Any]]) -> tuple[list[Tensor], list[Tensor]]:
    ids, labels = [], []
    for example in examples:
        if "loss_mask" not in example:
            raise UserError(
                "An example has no loss_mask. If the data has one, the Trainer has removed it: "
                "pass remove_unused_columns=False to its TrainingArguments."
            )
        ids.append(torch.as_tensor(example["input_ids"], dtype=torch.long))
        labels.append(ids[-1].where(torch.as_tensor(example["loss_mask"], dtype=torch.bool), IGNORE_INDEX))
        labels[-1][0] = IGNORE_INDEX  # Nothing predicts the first token: least of all the example before it.
    return ids, labels


def collator_for(tokenizer: PreTrainedTokenizerBase, *, packs: bool) -> Collator:
    return PackingCollator(tokenizer) if packs else PaddingCollator(tokenizer)


def parity_sample(split: Split) -> list[Any]:
    """The ids of the longest examples, for `choose_speedups`."""
    longest_first = np.argsort(-split.lengths, kind="stable")
    return [split.dataset[int(index)]["input_ids"] for index in longest_first[:SAMPLE_SIZE]]


@dataclass(frozen=True)
class MicroBatchSize:
    """How much goes through the model at once. A single example always does, both sides of a pair too."""

    packs: bool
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
            tokens = sum(lengths) if self.packs else max(lengths) * len(lengths)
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


@dataclass
class StepLoader:
    """Gives this process's micro-batches for each optimizer step."""

    split: Split
    batch_size: int
    seed: int
    micro_batch_size: MicroBatchSize
    collator: Collator
    together: int = 1
    """So many rows that share a prompt follow one another."""
    _epoch: int = field(default=-1, init=False)

    def __len__(self) -> int:
        """The steps in an epoch. The last may be short."""
        return math.ceil(len(self.split) / self.batch_size)

    def indices(self, step: int) -> NDArray[np.int64]:
        """A step's examples depend on the seed and the step's number alone, not on devices or restarts."""
        epoch, place = divmod(step, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, shuffled(self.split.groups, self.seed, epoch, self.together)
        return self._order[place * self.batch_size :][: self.batch_size]

    def micro_batches(self, step: int) -> list[Batch]:
        """In distributed training there may be none, in an epoch's last step."""
        longest_first = sorted(self.indices(step), key=self.split.lengths.__getitem__, reverse=True)
        # Dealt out like cards from a sorted pack, so every process gets about as many tokens.
        share = longest_first[processes.rank() :: processes.count()]
        return list(self.micro_batch_size.collate((self.split.dataset[int(i)] for i in share), self.collator))

    def spare(self) -> list[Batch]:
        """For a process that has no micro-batch, and needs one."""
        return [self.collator([self.split.dataset[int(self.indices(0)[0])]])]

    def token_count(self, step: int) -> int:
        return int(self.split.lengths[self.indices(step)].sum())


def shuffled(groups: NDArray[np.uint64], seed: int, epoch: int, together: int = 1) -> NDArray[np.int64]:
    """An epoch's order. A group's rows come in runs of `together`, and the runs are shuffled."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(groups))
    if together == 1 or len(np.unique(groups)) == len(groups):
        return order
    order = order[np.argsort(groups[order], kind="stable")]
    place_in_group = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    runs = np.cumsum(place_in_group % together == 0) - 1
    return order[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
