"""Attention over the engine's cache, read where it lies. Its twin is `padded_attention` in kv_cache.py.

Each token's sums are taken in one order, whatever else is in the pass. With the int8 layers, which round each
token by itself, that makes an answer the same bit for bit alone and among others.
"""

import math
from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from lorakit.fast.compiler import Array, claimed, empty, helper, kernel, new_tasks, scratch
from lorakit.fast.vectors import exp, full, load, prefetch, store, total

STEP = 16
"""A head's width is a multiple of this."""
_AHEAD = 4


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, step: Any, scale: float, window: int, softcap: float
) -> Tensor:
    out = empty((*query.shape[:2], values.shape[2]))
    slots, layout = step.table
    query = query if query.stride(-1) == 1 else query.contiguous()
    _paged(
        out, query, keys, values, slots, layout, int(layout[:, 3].max()), float(scale), window, float(softcap)
    )
    return out


@helper
def _scores(scores: Array, query: Array, keys: Array, values: Array, slots: Array, head: int) -> None:
    for j in range(len(slots)):
        sums, soon = full(0, STEP), slots[min(j + _AHEAD, len(slots) - 1)]
        for d in range(0, len(query), STEP):
            prefetch(keys, (soon, head, d))
            prefetch(values, (slots[j], head, d))
            sums = sums + load(query, d, STEP) * load(keys, (slots[j], head, d), STEP)
        scores[j] = total(sums)


@helper
def _softmax(scores: Array, count: int, scale: float, softcap: float) -> None:
    peak, sums = np.float32(-np.inf), full(0, STEP)
    for j in range(count):
        scores[j] = softcap * math.tanh(scores[j] * scale / softcap) if softcap else scores[j] * scale
        peak = max(peak, scores[j])
    store(scores, count, full(-np.inf, STEP))
    for j in range(0, count, STEP):
        store(scores, j, exp(load(scores, j, STEP) - peak))
        sums = sums + load(scores, j, STEP)
    for j in range(0, count, STEP):
        store(scores, j, load(scores, j, STEP) * (1 / total(sums)))


@kernel
def _paged(
    threads: int,
    out: Array,
    query: Array,
    keys: Array,
    values: Array,
    slots: Array,
    layout: Array,
    longest: int,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    tasks, heads = new_tasks(), query.shape[1]
    group = heads // keys.shape[1]
    for _ in prange(threads):
        scores = scratch(1, longest + 2 * STEP, np.float32)[0]
        for task in claimed(tasks, len(layout) * heads, 1):
            row, head = divmod(task, heads)
            token, count, first, length = layout[row, 0], layout[row, 1], layout[row, 2], layout[row, 3]
            for i in range(count):
                end = first + length - count + i + 1
                seen = slots[max(first, end - window) : end]
                _scores(scores, query[token + i, head], keys, values, seen, head // group)
                _softmax(scores, len(seen), scale, softcap)
                for d in range(0, out.shape[2], STEP):
                    sums = full(0, STEP)
                    for j in range(len(seen)):
                        sums = sums + load(values, (seen[j], head // group, d), STEP) * scores[j]
                    store(out, (token + i, head, d), sums)
