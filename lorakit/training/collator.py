"""Collators turn a list of examples into the tensors of one forward pass.

Both take dicts with `input_ids` and `loss_mask`, and give what a stock causal language model takes, so they
also work in a stock Trainer. `labels` are the ids that are learned, and -100 elsewhere. They are not shifted:
whoever takes the loss does that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from lorakit.errors import UserError
from lorakit.model.logprobs import IGNORED, Batch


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
            "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }


@dataclass(frozen=True)
class PackingCollator:
    """All examples end to end in one row, so no time is spent on padding.

    input_ids  a b c d e f      labels  . . c d . f      position_ids  0 1 2 3 0 1

    The positions start again with each example, and that alone tells attention where to stop. It suits models
    that read them so, such as GPT-2, GPT-NeoX, Llama and Qwen. With others, use PaddingCollator.
    """

    tokenizer: PreTrainedTokenizerBase
    packs = True

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        ids, labels = _ids_and_labels(examples)
        return {
            "input_ids": torch.cat(ids)[None],
            "position_ids": torch.cat([torch.arange(len(each)) for each in ids])[None],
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
        labels.append(ids[-1].where(torch.as_tensor(example["loss_mask"], dtype=torch.bool), IGNORED))
        labels[-1][0] = IGNORED  # Nothing predicts the first token: least of all the example before it.
    return ids, labels
