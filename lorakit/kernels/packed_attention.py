"""Causal attention over sequences that lie end to end in one row, by torch's own kernels."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float | None = None
) -> Tensor:
    """Each sequence attends to itself alone. Takes (tokens, heads, head width) and returns the same.

    A block-diagonal mask would cost the square of the row's length; this costs the sum of the squares.
    """
    # Neighbours of equal length go through as one batch, so blocks of running text take a single call.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
    sizes = [length * count for length, count in runs]
    outputs = []
    for (length, count), *parts in zip(
        runs, *(each.split(sizes) for each in (query, key, value)), strict=True
    ):
        q, k, v = (part.unflatten(0, (count, length)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
