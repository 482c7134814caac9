"""Computing once the tokens with which neighbours in a packed row both begin, such as a pair's prompt.

A token's state depends only on the tokens up to it, so equal beginnings have equal states:

    the examples   a b c d a b e f      all layers take   a b c d e f      kept     0 1 2 3 6 7
                                                                           sources  0 1 2 3 0 1 4 5

Attention alone spreads the row out again, so that e and f find a and b before them. It is a small part of
the work.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Sharing(NamedTuple):
    kept: Tensor
    """The places of the tokens that are computed."""
    sources: Tensor
    """For each token, which of those stands for it."""


def outputs_with_shared_prefixes(
    model: nn.Module, input_ids: Tensor, position_ids: Tensor, sequence_lengths: list[int], **options: Any
) -> Tensor:
    """What the model gives for the whole row. The packing patch must be applied."""
    sharing = Sharing(*(each.to(input_ids.device) for each in _find(input_ids[0].cpu(), sequence_lengths)))
    inputs = {"input_ids": input_ids[:, sharing.kept], "position_ids": position_ids[:, sharing.kept]}
    outputs = model(**inputs, sequence_lengths=sequence_lengths, sharing=sharing, **options).logits
    return outputs.index_select(1, sharing.sources)


def _find(ids: Tensor, lengths: list[int]) -> Sharing:
    places = torch.arange(len(ids))
    examples, firsts = ids.split(lengths), list(places.split(lengths))
    for n in range(1, len(lengths)):
        both = min(lengths[n - 1 : n + 1])
        shared = int((examples[n - 1][:both] == examples[n][:both]).cumprod(0).sum())
        firsts[n] = torch.cat([firsts[n - 1][:shared], firsts[n][shared:]])
    return Sharing(*torch.cat(firsts).unique(return_inverse=True))
