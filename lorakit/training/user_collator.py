"""A user's collator decides the ids and the labels. Ours then lays them out as this model needs them.

So a padded batch never meets packed attention, nor a packed one a model that cannot keep examples apart.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import set_seed

from lorakit.adapter.open import SavedModel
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


def checked_collator(collate: Collator, data: TokenizedData, start: SavedModel) -> "UserCollator | None":
    """None for our own two, which change nothing."""
    return None if type(collate) in (PackingCollator, PaddingCollator) else UserCollator(collate, data, start)


class UserCollator:
    """Tries `collate` on some of the data when it is made."""

    identity: str
    """Its part in the run's identity: a run resumes only with a collator that does the same."""

    def __init__(self, collate: Collator, data: TokenizedData, start: SavedModel) -> None:
        if isinstance(collate, type):
            raise _unusable(f"is the class {collate.__name__}", "Give an instance, made with the tokenizer")
        if data.train.has_rejected:
            raise _unusable("cannot be used with preference rows", "Leave it out")
        if getattr(collate, "mlm", False):
            raise _unusable("masks tokens as for BERT", "Make it with mlm=False")
        self._collate, self._vocabulary = collate, len(start.tokenizer)
        self._longest = min(start.source.position_limit or data.max_length, data.max_length)
        splits = [_groups(split) for split in (data.train, data.validation) if split]
        self._fields = self._fields_it_takes([group for groups in splits for group in groups])

        made, *held_out = map(self._try, splits)
        for examples in (made, *held_out):
            _check_labels(examples)
        given = [example for group in splits[0] for example in group]
        for change in _changes(given, made, data.template.stop_ids):
            logger.info(change)
        # Chance that no seed reaches would make every run another one.
        is_repeatable = _digest(made) == _digest(self._try(splits[0]))
        self.identity = _digest(made) if is_repeatable else "random"

    def before(self, ours: Collator) -> Collator:
        def collate(examples: list[Example]) -> Batch:
            ids, labels = zip(*self._labelled(examples), strict=True)
            batch = ours([{"input_ids": row, "loss_mask": row >= 0} for row in ids])
            laid_out = ours([{"input_ids": row, "loss_mask": row != IGNORE_INDEX} for row in labels])
            return batch | {"labels": laid_out["labels"]}

        collate.packs = getattr(ours, "packs", False)  # type: ignore[attr-defined]
        return collate

    def _fields_it_takes(self, groups: list[list[Example]]) -> Sequence[str]:
        errors = []
        for fields in (_FIELDS, _FIELDS[:-1], _FIELDS[:-2]):
            try:
                for group in groups:
                    self._collate(_offered(group, fields))
                return fields
            except Exception as error:  # The user's code may raise anything.
                errors.append(error)
        cause = f"{type(errors[0]).__name__}: {str(errors[0]).partition(chr(10))[0][:200]}"
        remedy = f"It gets a list of dicts of {', '.join(_FIELDS)}"
        raise _unusable(f"failed ({cause})", remedy) from errors[0]

    def _try(self, groups: list[list[Example]]) -> list[Labelled]:
        set_seed(0)  # The Trainer seeds anew.
        return [example for group in groups for example in self._labelled(group)]

    def _labelled(self, examples: list[Example]) -> list[Labelled]:
        batch = _tensors(self._collate(_offered(examples, self._fields)))
        made = _unpadded(batch, examples)
        if len(made) != len(examples):
            raise _unusable(
                f"makes {counted(len(made), 'sequence')} of {counted(len(examples), 'example')}",
                "Give each example a row, or position_ids that start from 0",
            )
        for ids, labels in made:
            if not 2 <= len(ids) <= self._longest:
                raise _unusable(
                    f"makes a sequence of {counted(len(ids), 'token')}",
                    f"Keep each from 2 to data.max_length, which is {self._longest:,}",
                )
            tokens = torch.cat([ids, labels[labels != IGNORE_INDEX]])
            if tokens.min() < 0 or tokens.max() >= self._vocabulary:
                raise _unusable(
                    "makes ids that the model lacks", f"Use its tokenizer, and {IGNORE_INDEX} for no label"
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


def _tensors(batch: object) -> dict[str, Tensor]:
    if not (isinstance(batch, Mapping) and "input_ids" in batch and batch.get("labels") is not None):
        raise _unusable("must return a dict with input_ids and labels", "DataCollatorForSeq2Seq does")
    if unknown := [name for name in batch if name not in _USED and not str(name).startswith(_REDUNDANT)]:
        raise _unusable(f"returns {unknown[0]}, which would have no effect", f"Keep to {', '.join(_USED)}")
    try:
        tensors = {name: torch.as_tensor(batch[name]).cpu() for name in _USED if batch.get(name) is not None}
    except (RuntimeError, TypeError, ValueError):
        raise _unusable("returns rows that make no tensor", "Pad them to one length") from None
    for name, rows in tensors.items():
        if rows.dim() != 2 or rows.shape != tensors["input_ids"].shape or (rows != rows.long()).any():
            raise _unusable(
                f"returns unfit {name}", "All must be whole numbers, of one shape: (rows, tokens)"
            )
    return {name: rows.long() for name, rows in tensors.items()}


def _unpadded(batch: dict[str, Tensor], examples: list[Example]) -> list[Labelled]:
    made: list[Labelled] = []
    for row, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        is_real = _real_tokens(batch, row, examples)
        if (labels[~is_real] != IGNORE_INDEX).any():
            raise _unusable(
                "puts labels on padding", f"Pad labels with {IGNORE_INDEX}, and give an attention_mask"
            )
        ids, labels = ids[is_real], labels[is_real]
        positions = batch["position_ids"][row, is_real] if "position_ids" in batch else torch.arange(len(ids))
        starts = (positions == 0).nonzero().flatten().tolist()[1:]
        if not all(part.equal(torch.arange(len(part))) for part in positions.tensor_split(starts)):
            raise _unusable("returns position_ids with gaps", "Count 0, 1, 2 and so on in each example")
        made += zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True)
    return made


def _real_tokens(batch: dict[str, Tensor], row: int, examples: list[Example]) -> Tensor:
    ids = batch["input_ids"][row]
    if "attention_mask" in batch:
        mask = batch["attention_mask"][row]
        if "0" in (marks := "".join(map(str, mask.tolist())).strip("0")) or marks.strip("1"):
            raise _unusable("returns an unfit attention_mask", "It must be 1 on tokens and 0 on padding")
        return mask.bool()
    if "position_ids" in batch or len(batch["input_ids"]) != len(examples):
        return torch.ones_like(ids, dtype=torch.bool)
    own = examples[row]["input_ids"].tolist()
    if len(ids) > len(own) and ids[: len(own)].tolist() != own:
        raise _unusable("does not say where its padding is", "Return an attention_mask too")
    return torch.arange(len(ids)) < len(own)


def _check_labels(made: list[Labelled]) -> None:
    count = sum(int((labels[1:] != IGNORE_INDEX).sum()) for _, labels in made)
    same = sum(int((labels == ids).sum()) for ids, labels in made)
    ahead = sum(int((labels[:-1] == ids[1:]).sum()) for ids, labels in made)
    if not count:
        raise _unusable("leaves nothing to learn", f"Not every label may be {IGNORE_INDEX}")
    if ahead > max(same, count / 2):
        raise _unusable("shifts its labels", "Put each under its own token: the loss does the shifting")


def _changes(given: list[Example], made: list[Labelled], end_ids: Iterable[int]) -> list[str]:
    usual = Counter(id_ for row in given for id_ in row["input_ids"][1:][row["loss_mask"][1:]].tolist())
    theirs = Counter(id_ for _, labels in made for id_ in labels[1:].tolist() if id_ != IGNORE_INDEX)
    if theirs == usual:
        return []
    messages = [
        f"data_collator changes what is learned. In {counted(len(given), 'example')} with "
        f"{counted(usual.total(), 'label')}, it adds {(theirs - usual).total():,} and removes "
        f"{(usual - theirs).total():,}. The token counts below are from before it."
    ]
    if any(usual[id_] for id_ in end_ids) and not any(theirs[id_] for id_ in end_ids):
        messages.append(
            "It removes every end token, so the model will not learn to stop. Is that its pad token?"
        )
    if empty := sum(bool((labels[1:] == IGNORE_INDEX).all()) for _, labels in made):
        messages.append(f"It leaves {empty:,} of those examples without a label.")
    return messages


def _digest(made: list[Labelled]) -> str:
    content = repr([(ids.tolist(), labels[1:].tolist()) for ids, labels in made])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _unusable(fault: str, remedy: str) -> UserError:
    return UserError(f"data_collator {fault}. {remedy}.")
