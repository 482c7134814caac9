"""The two shapes in which sequences enter a model: packed into one row, or padded to a rectangle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100


class Tokens(Protocol):
    """Token ids, and a mask of those that are learned."""

    @property
    def ids(self) -> Any: ...
    @property
    def learned(self) -> Any: ...


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    """Keyword arguments for the model."""
    targets: torch.Tensor
    """For each position, the next token if that is learned, else IGNORED."""


def pack(sequences: Sequence[Tokens], device: torch.device) -> Batch:
    """One row without padding. Only a model with packed attention keeps the sequences apart."""
    ids, targets = zip(*map(_shifted, sequences), strict=True)
    inputs = {
        "input_ids": torch.cat(ids)[None].to(device),
        "position_ids": torch.cat([torch.arange(len(each)) for each in ids])[None].to(device),
        "sequence_lengths": tuple(map(len, ids)),
    }
    return Batch(inputs, torch.cat(targets)[None].to(device))


def pad(sequences: Sequence[Tokens], device: torch.device) -> Batch:
    """A row each. Padding is known by its place, not its id, so an end-of-text token is still learned."""
    ids, targets = zip(*map(_shifted, sequences), strict=True)
    inputs = {
        "input_ids": pad_sequence(list(ids), batch_first=True).to(device),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True).to(device),
    }
    return Batch(inputs, pad_sequence(list(targets), batch_first=True, padding_value=IGNORED).to(device))


def _shifted(sequence: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
    # The last token predicts nothing, so it is a target only and never enters the model.
    ids, learned = torch.tensor(sequence.ids, dtype=torch.long), torch.tensor(sequence.learned)
    return ids[:-1], ids[1:].where(learned[1:], IGNORED)
