"""A user's collator decides the ids and the labels. Ours then lays them out as this model needs them.

So a padded batch never meets packed attention, nor a packed one a model that cannot keep examples apart.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import set_seed

from lorakit.console import counted
from lorakit.data.dataset import Split, TokenizedData
from lorakit.data.records import Example
from lorakit.errors import UserError
from lorakit.model.logprobs import IGNORE_INDEX, Batch
from lorakit.training.collator import Collator, PackingCollator, PaddingCollator

logger = logging.getLogger(__name__)

Labelled = tuple[Tensor, Tensor]
"""One example's ids and labels, without padding."""

_FIELDS = ("input_ids", "attention_mask", "labels", "loss_mask")
"""What a collator is offered. transformers' own cannot pad the last, and some not the last two."""
_USED = ("input_ids", "labels", "attention_mask", "position_ids")
_REDUNDANT = ("loss_mask", "use_cache", "seq_idx", "cu_seq_lens_", "max_length_")
_TRIED_EXAMPLES, _TRIED_AT_ONCE = 256, 4


def checked_collator(collate: Collator, data: TokenizedData) -> "UserCollator | None":
    """None for our own two, which change nothing."""
    return None if type(collate) in (PackingCollator, PaddingCollator) else UserCollator(collate, data)


class UserCollator:
    """Tries `collate` on some of the data when it is made."""

    identity: str
    """Its part in the run's identity: a run resumes only with a collator that does the same."""

    def __init__(self, collate: Collator, data: TokenizedData) -> None:
        if data.train.has_rejected:
            raise _unusable("cannot be used with preference rows", "Leave it out")
        if getattr(collate, "mlm", False):
            raise _unusable("masks tokens as for BERT", "Make it with mlm=False")
        self._collate, self._longest = collate, data.max_length
        splits = [_groups(split) for split in (data.train, data.validation) if split]
        self._fields = self._fields_it_takes([group for groups in splits for group in groups])

        made, *held_out = map(self._try, splits)
        for examples in (made, *held_out):
            _check_labels(examples)
        _say_changes([example for group in splits[0] for example in group], made, data.template.stop_ids)
        # Chance that no seed reaches would make every run another one.
        self.identity = _digest(made) if _digest(made) == _digest(self._try(splits[0])) else "random"

    def __call__(self, ours: Collator, examples: list[Example]) -> Batch:
        ids, labels = zip(*self._labelled(examples), strict=True)
        batch = ours([{"input_ids": row, "loss_mask": row >= 0} for row in ids])
        laid_out = ours([{"input_ids": row, "loss_mask": row != IGNORE_INDEX} for row in labels])
        return batch | {"labels": laid_out["labels"]}

    def _fields_it_takes(self, groups: list[list[Example]]) -> Sequence[str]:
        errors = []
        for fields in (_FIELDS, _FIELDS[:-1], _FIELDS[:-2]):
            try:
                for group in groups:
                    self._collate(_offered(group, fields))
                return fields
            except Exception as error:  # The user's code may raise anything.
                errors.append(error)
        remedy = f"It is called with a list of dicts of {', '.join(_FIELDS)}"
        raise _unusable(f"failed ({errors[0]!r:.200})", remedy) from errors[0]

    def _try(self, groups: list[list[Example]]) -> list[Labelled]:
        set_seed(0)  # The Trainer seeds anew.
        return [example for group in groups for example in self._labelled(group)]

    def _labelled(self, examples: list[Example]) -> list[Labelled]:
        made = _unpadded(self._collate(_offered(examples, self._fields)), examples)
        if len(made) != len(examples) or not all(2 <= len(ids) <= self._longest for ids, _ in made):
            raise _unusable(
                f"must make a sequence of 2 to {self._longest:,} tokens (data.max_length) of each example",
                "Give each a row, or position_ids that start from 0",
            )
        return made


def _groups(split: Split) -> list[list[Example]]:
    """Examples of all lengths, the extremes among them, in groups that need padding."""
    places = np.linspace(0, len(split) - 1, min(len(split), _TRIED_EXAMPLES)).round().astype(int)
    examples = [split.dataset[int(index)] for index in np.argsort(split.lengths, kind="stable")[places]]
    count = -(-len(examples) // _TRIED_AT_ONCE)
    return [examples[first::count] for first in range(count)]


def _offered(examples: list[Example], fields: Sequence[str]) -> list[dict[str, list[int]]]:
    offered = []
    for example in examples:
        ids, mask = example["input_ids"], example["loss_mask"]
        values = ids, np.ones_like(ids), np.where(mask, ids, IGNORE_INDEX), mask
        offered.append({name: value.tolist() for name, value in zip(fields, values, strict=False)})
    return offered


def _unpadded(batch: Any, examples: list[Example]) -> list[Labelled]:
    if not (isinstance(batch, Mapping) and "input_ids" in batch and batch.get("labels") is not None):
        raise _unusable("must return a dict with input_ids and labels", "DataCollatorForSeq2Seq does")
    if unknown := [name for name in batch if name not in _USED and not str(name).startswith(_REDUNDANT)]:
        raise _unusable(f"returns {unknown[0]}, which would have no effect", f"Keep to {', '.join(_USED)}")
    given = {name: torch.as_tensor(batch[name]).cpu().long() for name in _USED if batch.get(name) is not None}
    ids, labels = given["input_ids"], given["labels"]
    if given.keys() == {"input_ids", "labels"} and len({len(row["input_ids"]) for row in examples}) > 1:
        raise _unusable("does not say where its padding is", "Return an attention_mask or position_ids too")
    is_real = given.get("attention_mask", torch.ones_like(ids)).bool()
    if (labels[~is_real] != IGNORE_INDEX).any():
        raise _unusable("puts labels on padding", f"Pad labels with {IGNORE_INDEX}")
    positions = given.get("position_ids", is_real.cumsum(1) - 1)[is_real]
    starts = (positions == 0).nonzero().flatten().tolist()[1:]
    if not all(part.equal(torch.arange(len(part))) for part in positions.tensor_split(starts)):
        raise _unusable("returns position_ids with gaps", "Count 0, 1, 2 and so on in each example")
    return list(zip(ids[is_real].tensor_split(starts), labels[is_real].tensor_split(starts), strict=True))


def _check_labels(made: list[Labelled]) -> None:
    count = sum(int((labels[1:] != IGNORE_INDEX).sum()) for _, labels in made)
    same = sum(int((labels == ids).sum()) for ids, labels in made)
    ahead = sum(int((labels[:-1] == ids[1:]).sum()) for ids, labels in made)
    if not count:
        raise _unusable("leaves nothing to learn", f"Not every label may be {IGNORE_INDEX}")
    if ahead > max(same, count / 2):
        raise _unusable("shifts its labels", "Put each under its own token: the loss does the shifting")


def _say_changes(given: list[Example], made: list[Labelled], end_ids: Sequence[int]) -> None:
    usual = Counter(id_ for row in given for id_ in row["input_ids"][1:][row["loss_mask"][1:]].tolist())
    theirs = Counter(id_ for _, labels in made for id_ in labels[1:].tolist() if id_ != IGNORE_INDEX)
    if theirs != usual:
        logger.info(
            f"data_collator changes what is learned. In {counted(len(given), 'example')} with "
            f"{counted(usual.total(), 'label')}, it adds {(theirs - usual).total():,} and removes "
            f"{(usual - theirs).total():,}. The token counts below are from before it."
        )
    if any(usual[id_] for id_ in end_ids) and not any(theirs[id_] for id_ in end_ids):
        logger.info("It removes every end token, so the model will not learn to stop. Is that its pad token?")


def _digest(made: list[Labelled]) -> str:
    content = repr([(ids.tolist(), labels[1:].tolist()) for ids, labels in made])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _unusable(fault: str, remedy: str) -> UserError:
    return UserError(f"data_collator {fault}. {remedy}.")
