"""Causal attention over sequences that lie end to end in one row."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorakit.kernels.blocked_attention import BLOCK, blocked_attention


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
        outputs.append(_causal(q, k, v, scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    options: dict[str, Any] = {"is_causal": True, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if not (v.is_cpu and v.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, **options)
    with torch.autocast("cpu", enabled=False):
        if q.shape[2] >= BLOCK:
            return blocked_attention(q.to(v), k.to(v), v, scale)
        # In bf16 the CPU compiles code for each new length, which takes longer than a short sequence does.
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), **options).to(v)
