"""Causal attention over a packed row in one call, in fp32, with grouped heads and shared prefixes.

A task is one head over a run of sequences, each of which begins as the one before it does. Their keys and
values lie on a stack: the next sequence leaves what it shares, and writes its own above that.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lorakit.fast.kernels.compiled.compiler import Array, empty, helper, kernel
from lorakit.fast.kernels.compiled.tasks import claimed, new_tasks, scratch
from lorakit.fast.kernels.compiled.tiles import COLUMNS, LANES, ROWS, float_tile
from lorakit.fast.kernels.compiled.vectors import copy_turned, exp, full, larger, largest, load, store, total

STEP = 8
"""A head's width is a multiple of this."""
_QUERIES = 8 * ROWS
"""At a time. Only their scores are held, and the backward pass takes them again."""
_LARGEST_NARROWED = 32
"""Rounding a query or key moves its scores in proportion, and the backward pass takes their exponential.
GPT-2's stay below this. Pythia's give scores of 163,000, which fp16 would move by dozens."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    shared: Sequence[int],
    scale: float,
    *,
    narrows: bool = False,
) -> Tensor:
    """Takes (tokens, heads, head width) and returns the same.

    The first `shared` tokens of a sequence are those of the one before it, and are not in the row again.
    If it `narrows`, the backward pass gets small inputs in fp16.
    """
    own = np.subtract(lengths, shared)
    layout = np.stack([own.cumsum() - own, shared, lengths], axis=1).astype(np.int64)
    runs = np.append(np.flatnonzero(layout[:, 1] == 0), len(layout))
    return _Attention.apply(query, key, value, layout, runs, float(scale), narrows)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Array,
        runs: Array,
        scale: float,
        narrows: bool,
    ) -> Tensor:
        inputs, out = (query, key, value), empty(query.shape)
        ctx.plan = layout, runs, int(layout[:, 2].max()), scale
        tops = np.zeros((len(runs) - 1) * query.shape[1], np.float32)
        _forward(out, tops, *map(_floats, inputs), *ctx.plan)
        narrows = narrows and any(ctx.needs_input_grad) and tops.max() < _LARGEST_NARROWED
        ctx.save_for_backward(
            *(empty(each.shape, torch.float16).copy_(each) if narrows else each for each in inputs)
        )
        return out.to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Each head has key and value gradients of its own, so that no two tasks write to one place.
        query, key, value = (empty(grad.shape) for _ in range(3))
        inputs = ctx.saved_tensors
        _backward(query, key, value, _floats(grad), *map(_floats, inputs), *ctx.plan)
        if (key_heads := inputs[1].shape[1]) < grad.shape[1]:
            key, value = (each.unflatten(1, (key_heads, -1)).sum(dim=2) for each in (key, value))
        return query, key, value, None, None, None, None


def _floats(heads: Tensor) -> Tensor:
    is_ready = heads.dtype == torch.float32 and heads.stride(-1) == 1
    return heads if is_ready else empty(heads.shape).copy_(heads)


@helper
def _up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@helper
def _take(rows: Array, at: int, heads: Array, first: int, count: int, head: int, scale: float) -> float:
    """rows[at:] = scale * heads[first : first + count, head]. Returns the largest size before scaling."""
    top = full(0, STEP)
    for i in range(count):
        for d in range(0, heads.shape[2], STEP):
            each = load(heads, (first + i, head, d), STEP)
            store(rows, (at + i, d), each * scale)
            top = larger(top, each * each)
    return np.sqrt(largest(top))


@helper
def _take_turned(columns: Array, at: int, heads: Array, first: int, count: int, head: int) -> None:
    for i in range(0, count, STEP):
        for d in range(0, heads.shape[2], STEP):
            if i + STEP <= count:
                copy_turned(columns, (d, at + i), heads, (first + i, head, d))
            else:
                for row in range(i, count):
                    for column in range(d, d + STEP):
                        columns[column, at + row] = heads[first + row, head, column]


@helper
def _put(heads: Array, first: int, count: int, head: int, rows: Array, at: int, scale: float) -> None:
    for i in range(count):
        for d in range(0, heads.shape[2], STEP):
            store(heads, (first + i, head, d), load(rows, (at + i, d), STEP) * scale)


@helper
def _scores(out: Array, rows: Array, columns: Array, count: int, at: int, width: int) -> None:
    """rows @ columns, as far as each of `count` tokens from position `at` on can see."""
    for i in range(0, count, ROWS):
        for j in range(0, at + min(i + ROWS, count), COLUMNS):
            float_tile(out, rows, columns, (i, j), (0, width), ROWS, COLUMNS, False)


@helper
def _mix(out: Array, weights: Array, rows: Array, count: int, at: int) -> None:
    for i in range(0, count, ROWS):
        for d in range(0, out.shape[1], COLUMNS):
            float_tile(out, weights, rows, (i, d), (0, at + min(i + ROWS, count)), ROWS, COLUMNS, False)


@helper
def _spread(sums: Array, weights: Array, rows: Array, count: int, at: int) -> None:
    """sums += weights.T @ rows"""
    turned = weights.T
    for j in range(0, at + count, ROWS):
        for d in range(0, sums.shape[1], COLUMNS):
            float_tile(sums, turned, rows, (j, d), (max(0, j - at), count), ROWS, COLUMNS, True)


@helper
def _softmax(scores: Array, count: int, at: int) -> None:
    """Beyond what a token sees it leaves zeros, as far as a tile reaches."""
    for i in range(count):
        seen = at + i + 1
        store(scores, (i, seen), full(-np.inf, LANES))
        top, sums = full(-np.inf, LANES), full(0, LANES)
        for j in range(0, seen, LANES):
            top = larger(top, load(scores, (i, j), LANES))
        peak = largest(top)
        for j in range(0, seen, LANES):
            each = exp(load(scores, (i, j), LANES) - peak)
            store(scores, (i, j), each)
            sums = sums + each
        share = 1 / total(sums)
        for j in range(0, seen, LANES):
            store(scores, (i, j), load(scores, (i, j), LANES) * share)
        store(scores, (i, seen), full(0, 8))


@helper
def _softmax_gradient(grads: Array, probs: Array, count: int, at: int) -> None:
    for i in range(count):
        seen, sums = at + i + 1, full(0, LANES)
        store(grads, (i, seen), full(0, LANES))
        for j in range(0, seen, LANES):
            sums = sums + load(probs, (i, j), LANES) * load(grads, (i, j), LANES)
        mean = total(sums)
        for j in range(0, seen, LANES):
            store(grads, (i, j), load(probs, (i, j), LANES) * (load(grads, (i, j), LANES) - mean))
        store(grads, (i, seen), full(0, 8))


@helper
def _room(longest: int) -> int:
    """An odd number of cache lines, or a column's numbers would all compete for one place in the cache."""
    return _up(longest + 16, 64) + 16


@kernel
def _forward(
    threads: int,
    out: Array,
    tops: Array,
    query: Array,
    key: Array,
    value: Array,
    layout: Array,
    runs: Array,
    longest: int,
    scale: float,
) -> None:
    tasks, (_, heads, width) = new_tasks(), query.shape
    group, room, padded = heads // key.shape[1], _room(longest), _up(width, COLUMNS)
    for _thread in prange(threads):
        keys, values = scratch(width, room, np.float32), scratch(room, padded, np.float32)
        rows, probs = scratch(_QUERIES, padded, np.float32), scratch(_QUERIES, room, np.float32)
        for task in claimed(tasks, len(tops), 1):
            run, head = divmod(task, heads)
            for sequence in range(runs[run], runs[run + 1]):
                first, shared, length = layout[sequence, 0], layout[sequence, 1], layout[sequence, 2]
                _take_turned(keys, shared, key, first, length - shared, head // group)
                top = _take(values, shared, key, first, length - shared, head // group, 1.0)
                top = max(top, _take(values, shared, value, first, length - shared, head // group, 1.0))
                for at in range(shared, length, _QUERIES):
                    token, count = first + at - shared, min(_QUERIES, length - at)
                    top = max(top, _take(rows, 0, query, token, count, head, scale))
                    _scores(probs, rows, keys, count, at, width)
                    _softmax(probs, count, at)
                    _mix(rows, probs, values, count, at)
                    _put(out, token, count, head, rows, 0, 1.0)
                tops[task] = max(tops[task], top)


@kernel
def _backward(
    threads: int,
    grad_query: Array,
    grad_key: Array,
    grad_value: Array,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    layout: Array,
    runs: Array,
    longest: int,
    scale: float,
) -> None:
    tasks, (_, heads, width) = new_tasks(), query.shape
    group, room, padded = heads // key.shape[1], _room(longest), _up(width, COLUMNS)
    for _thread in prange(threads):
        keys, values = scratch(width, room, np.float32), scratch(width, room, np.float32)
        key_rows, tokens = scratch(room, padded, np.float32), np.empty(room, np.int64)
        key_sums, value_sums = scratch(room, padded, np.float32), scratch(room, padded, np.float32)
        rows, upstream = scratch(_QUERIES, padded, np.float32), scratch(_QUERIES, padded, np.float32)
        probs, grads = scratch(_QUERIES, room, np.float32), scratch(_QUERIES, room, np.float32)
        for task in claimed(tasks, (len(runs) - 1) * heads, 1):
            run, head = divmod(task, heads)
            for sequence in range(runs[run], runs[run + 1]):
                first, shared, length = layout[sequence, 0], layout[sequence, 1], layout[sequence, 2]
                _take_turned(keys, shared, key, first, length - shared, head // group)
                _take_turned(values, shared, value, first, length - shared, head // group)
                _take(key_rows, shared, key, first, length - shared, head // group, 1.0)
                for at in range(shared, length):
                    tokens[at] = first + at - shared
                    for d in range(0, padded, COLUMNS):
                        store(key_sums, (at, d), full(0, COLUMNS))
                        store(value_sums, (at, d), full(0, COLUMNS))
                for at in range(shared, length, _QUERIES):
                    token, count = tokens[at], min(_QUERIES, length - at)
                    _take(rows, 0, query, token, count, head, scale)
                    _take(upstream, 0, grad, token, count, head, 1.0)
                    _scores(probs, rows, keys, count, at, width)
                    _softmax(probs, count, at)
                    _scores(grads, upstream, values, count, at, width)
                    _softmax_gradient(grads, probs, count, at)
                    _spread(value_sums, probs, upstream, count, at)
                    _spread(key_sums, grads, rows, count, at)
                    _mix(rows, grads, key_rows, count, at)
                    _put(grad_query, token, count, head, rows, 0, scale)
                # What the next sequence does not share has its whole gradient now.
                for at in range(layout[sequence + 1, 1] if sequence + 1 < len(layout) else 0, length):
                    _put(grad_key, tokens[at], 1, head, key_sums, at, 1.0)
                    _put(grad_value, tokens[at], 1, head, value_sums, at, 1.0)
