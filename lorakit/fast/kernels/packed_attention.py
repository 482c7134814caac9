"""Causal attention over sequences that lie end to end in one row, in one call of torch's own kernels.

A block-diagonal mask would cost the square of the row's length. FlashAttention takes the lengths instead, but
needs Ampere and 16 bits. Elsewhere the sequences are padded on the right, where no real token looks.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_MOST_PADDED = 4
"""Times the tokens. Lengths that are so uneven go in several calls."""
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN would plan anew for each shape."""


class _Layout(NamedTuple):
    sources: list[Tensor]
    """For each call, where its tokens lie in the row."""
    places: Tensor
    """For each token of the row, where it lies in the calls' outputs."""
    bounds: Tensor


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], shared: Sequence[int], scale: float
) -> Tensor:
    """Takes (tokens, heads, head width) and returns the same.

    The first `shared` tokens of a sequence are those of the one before it, and are not in the row again.
    """
    # With enable_gqa, torch would take its quadratic kernel before Ampere, and in fp32.
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for each in (key, value))
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    heads = [query.to(value.dtype), key.to(value.dtype), value]
    if len(set(lengths)) == 1 and not any(shared):  # Blocks of text are a batch as they lie.
        return _batched([each.unflatten(0, (len(lengths), -1)) for each in heads], scale)
    is_flash = query.shape == value.shape and has_flash(value.device, value.dtype, value.shape[-1])
    return (_flash if is_flash else _padded)(heads, tuple(lengths), tuple(shared), scale)


def row_sources(lengths: Sequence[int], shared: Sequence[int]) -> list[NDArray[np.int64]]:
    """For each sequence, where its tokens lie in a row that holds a shared prefix once."""
    sources, first = [np.empty(0, np.int64)], 0
    for length, skipped in zip(lengths, shared, strict=True):
        sources.append(np.append(sources[-1][:skipped], np.arange(first, first + length - skipped)))
        first += length - skipped
    return sources[1:]


@functools.cache
def has_flash(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """By trying it, as the card, the system and the build of torch all have a say."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    heads = torch.randn((3, 12, 2, width), generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        fast, plain = (each(list(heads), (5, 9), (0, 2), 0.05) for each in (_flash, _padded))
    except (ImportError, RuntimeError, TypeError):
        return False
    return torch.allclose(fast, plain, atol=0.05)


def _flash(heads: list[Tensor], lengths: tuple[int, ...], shared: tuple[int, ...], scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    [sources], places, bounds = _layout(lengths, shared, heads[0].device, padded=False)
    q, k, v = (each.index_select(0, sources) if any(shared) else each.contiguous() for each in heads)
    out = varlen_attn(q, k, v, bounds, bounds, max(lengths), max(lengths), scale=scale, window_size=(-1, 0))
    assert isinstance(out, Tensor)
    return out.index_select(0, places) if any(shared) else out


def _padded(heads: list[Tensor], lengths: tuple[int, ...], shared: tuple[int, ...], scale: float) -> Tensor:
    layout, outputs = _layout(lengths, shared, heads[0].device, padded=True), []
    for rows in layout.sources:
        batch = [each.index_select(0, rows.flatten()).unflatten(0, rows.shape) for each in heads]
        outputs.append(_batched(batch, scale))
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, layout.places)


def _batched(heads: list[Tensor], scale: float) -> Tensor:
    """From (sequences, tokens, heads, head width) to a row again."""
    q, k, v = (each.transpose(1, 2) for each in heads)
    with sdpa_kernel(_WITHOUT_CUDNN):
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    return attended.transpose(1, 2).flatten(0, 1)


@functools.lru_cache(maxsize=1)  # All layers take the same.
@torch.inference_mode(False)
def _layout(lengths: tuple[int, ...], shared: tuple[int, ...], device: torch.device, padded: bool) -> _Layout:
    rows = row_sources(lengths, shared)
    calls = [_pad(group) for group in _groups(rows)] if padded else [np.concatenate(rows)]
    # Padding is -1. It reads the first token, and nothing reads what it gives.
    places = np.unique(np.concatenate([[-1], *map(np.ravel, calls)]), return_index=True)[1][1:] - 1
    arrays = [places, np.cumsum([0, *lengths], dtype=np.int32), *(each.clip(min=0) for each in calls)]
    tensors = [torch.from_numpy(each).to(device, non_blocking=device.type == "cuda") for each in arrays]
    return _Layout(tensors[2:], *tensors[:2])


def _groups(rows: list[NDArray[np.int64]]) -> list[list[NDArray[np.int64]]]:
    groups: list[list[NDArray[np.int64]]] = []
    room = 0
    for row in sorted(rows, key=len, reverse=True):
        if not groups or room + _MOST_PADDED * len(row) < len(groups[-1][0]):
            groups, room = [*groups, []], 0
        groups[-1].append(row)
        room += _MOST_PADDED * len(row) - len(groups[-1][0])
    return groups


def _pad(rows: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.stack([np.pad(row, (0, len(rows[0]) - len(row)), constant_values=-1) for row in rows])
