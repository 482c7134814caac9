"""The CPU's kernels in floats: attention, rotary embeddings, activations, norms and the head's softmax.

Each is a function on tensors, followed by the loops that numba compiles. ops.py says whether they can run.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from lorakit.fast.compiler import Array, claimed, empty, helper, kernel, new_tasks, scratch
from lorakit.fast.vectors import (
    COLUMNS,
    LANES,
    ROWS,
    any_above,
    exp,
    float_tile,
    full,
    larger,
    largest,
    load,
    smaller,
    store,
    total,
    transpose_floats,
)
from lorakit.model.logprobs import NO_LIMIT

HEAD_STEP = 8
"""A head's width is a multiple of this, and so is half of it for rotary embeddings."""
_QUERIES = 8 * ROWS
"""At a time. Only their scores are held, and the backward pass takes them again."""
_LARGEST_IN_FP16 = 32
"""Rounding a query or key moves its scores in proportion, and the backward pass takes their exponential.
GPT-2's stay below this. Pythia's give scores of 163,000, which fp16 would move by dozens."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    shared: Sequence[int],
    scale: float,
    window: int = NO_LIMIT,
    softcap: float = 0.0,
    saves_fp16: bool = False,
) -> Tensor:
    """As ops.py's `packed_attention`. With `saves_fp16`, the backward pass gets small inputs in fp16.

    A task is one head over a run of sequences, each of which begins as the one before it does. Their keys and
    values lie on a stack: the next sequence leaves what it shares, and writes its own above that.
    """
    own = np.subtract(lengths, shared)
    layout = np.stack([own.cumsum() - own, shared, lengths], axis=1).astype(np.int64)
    runs = np.append(np.flatnonzero(layout[:, 1] == 0), len(layout))
    plan = layout, runs, int(max(lengths)), float(scale), int(window), float(softcap)
    return _Attention.apply(query, key, value, plan, saves_fp16)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: Any, saves_fp16: bool) -> Tensor:
        inputs, out, ctx.plan = (query, key, value), empty(query.shape), plan
        tops = np.zeros((len(plan[1]) - 1) * query.shape[1], np.float32)
        _attention_forward(out, tops, *map(_floats, inputs), *ctx.plan)
        saves_fp16 = saves_fp16 and any(ctx.needs_input_grad) and tops.max() < _LARGEST_IN_FP16
        ctx.save_for_backward(*(empty(x.shape, torch.float16).copy_(x) if saves_fp16 else x for x in inputs))
        return out.to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Each head has key and value gradients of its own, so that no two tasks write to one place.
        query, key, value = (empty(grad.shape) for _ in range(3))
        inputs = ctx.saved_tensors
        _attention_backward(query, key, value, _floats(grad), *map(_floats, inputs), *ctx.plan)
        groups = (x.unflatten(1, (inputs[1].shape[1], -1)).unbind(2) for x in (key, value))
        return query, *(reduce(torch.add, heads) for heads in groups), None, None


def _floats(heads: Tensor) -> Tensor:
    is_ready = heads.dtype == torch.float32 and heads.stride(-1) == 1
    return heads if is_ready else empty(heads.shape).copy_(heads)


@helper
def _up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@helper
def _take(rows: Array, at: int, heads: Array, first: int, count: int, head: int, scale: float) -> float:
    """rows[at:] = scale * heads[first : first + count, head]. Returns the largest size before scaling."""
    top = full(0, HEAD_STEP)
    for i in range(count):
        for d in range(0, heads.shape[2], HEAD_STEP):
            x = load(heads, (first + i, head, d), HEAD_STEP)
            store(rows, (at + i, d), x * scale)
            top = larger(top, x * x)
    return np.sqrt(largest(top))


@helper
def _take_transposed(columns: Array, at: int, heads: Array, first: int, count: int, head: int) -> None:
    for i in range(0, count, HEAD_STEP):
        for d in range(0, heads.shape[2], HEAD_STEP):
            if i + HEAD_STEP <= count:
                transpose_floats(columns, (d, at + i), heads, (first + i, head, d))
            else:
                for row in range(i, count):
                    for column in range(d, d + HEAD_STEP):
                        columns[column, at + row] = heads[first + row, head, column]


@helper
def _put(heads: Array, first: int, count: int, head: int, rows: Array, at: int, scale: float) -> None:
    for i in range(count):
        for d in range(0, heads.shape[2], HEAD_STEP):
            store(heads, (first + i, head, d), load(rows, (at + i, d), HEAD_STEP) * scale)


@helper
def _scores(out: Array, rows: Array, columns: Array, count: int, at: int, width: int) -> None:
    """rows @ columns, as far as each of `count` tokens from position `at` on can see."""
    for i in range(0, count, ROWS):
        for j in range(0, at + min(i + ROWS, count), COLUMNS):
            float_tile(out, rows, columns, (i, j), (0, width), ROWS, COLUMNS, False)


@helper
def _weighted_sum(out: Array, weights: Array, rows: Array, count: int, at: int) -> None:
    for i in range(0, count, ROWS):
        for d in range(0, out.shape[1], COLUMNS):
            float_tile(out, weights, rows, (i, d), (0, at + min(i + ROWS, count)), ROWS, COLUMNS, False)


@helper
def _add_transposed(sums: Array, weights: Array, rows: Array, count: int, at: int) -> None:
    """sums += weights.T @ rows"""
    transposed = weights.T
    for j in range(0, at + count, ROWS):
        for d in range(0, sums.shape[1], COLUMNS):
            float_tile(sums, transposed, rows, (j, d), (max(0, j - at), count), ROWS, COLUMNS, True)


@helper
def _cap(scores: Array, slopes: Array, count: int, at: int, softcap: float) -> None:
    """scores = softcap * tanh(scores / softcap), after its derivative has gone into `slopes`."""
    for i in range(count if softcap else 0):
        for j in range(0, at + i + 1, LANES):
            power = exp(smaller(load(scores, (i, j), LANES) * (2 / softcap), 40))
            tanh = (power - 1) / (power + 1)
            store(slopes, (i, j), full(1, LANES) - tanh * tanh)
            store(scores, (i, j), tanh * softcap)


@helper
def _causal_softmax(scores: Array, count: int, at: int, window: int) -> None:
    """Beyond what a token sees it leaves zeros, as far as a tile reaches."""
    for i in range(count):
        seen = at + i + 1
        store(scores, (i, seen), full(-np.inf, LANES))
        for j in range(seen - window):
            scores[i, j] = -np.inf
        top, sums = full(-np.inf, LANES), full(0, LANES)
        for j in range(0, seen, LANES):
            top = larger(top, load(scores, (i, j), LANES))
        peak = largest(top)
        for j in range(0, seen, LANES):
            x = exp(load(scores, (i, j), LANES) - peak)
            store(scores, (i, j), x)
            sums = sums + x
        share = 1 / total(sums)
        for j in range(0, seen, LANES):
            store(scores, (i, j), load(scores, (i, j), LANES) * share)
        store(scores, (i, seen), full(0, 8))


@helper
def _softmax_gradient(grads: Array, probs: Array, slopes: Array, count: int, at: int, softcap: float) -> None:
    for i in range(count):
        seen, sums = at + i + 1, full(0, LANES)
        store(grads, (i, seen), full(0, LANES))
        for j in range(0, seen, LANES):
            sums = sums + load(probs, (i, j), LANES) * load(grads, (i, j), LANES)
        mean = total(sums)
        for j in range(0, seen, LANES):
            x = load(probs, (i, j), LANES) * (load(grads, (i, j), LANES) - mean)
            store(grads, (i, j), x * load(slopes, (i, j), LANES) if softcap else x)
        store(grads, (i, seen), full(0, 8))


@helper
def _room(longest: int) -> int:
    """An odd number of cache lines, or a column's numbers would all compete for one place in the cache."""
    return _up(longest + 16, 64) + 16


@kernel
def _attention_forward(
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
    window: int,
    softcap: float,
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
                _take_transposed(keys, shared, key, first, length - shared, head // group)
                top = _take(values, shared, key, first, length - shared, head // group, 1.0)
                top = max(top, _take(values, shared, value, first, length - shared, head // group, 1.0))
                for at in range(shared, length, _QUERIES):
                    token, count = first + at - shared, min(_QUERIES, length - at)
                    top = max(top, _take(rows, 0, query, token, count, head, scale))
                    start = max(0, at + 1 - window) // COLUMNS * COLUMNS  # No window reaches earlier tiles.
                    _scores(probs, rows, keys[:, start:], count, at - start, width)
                    _cap(probs, probs, count, at - start, softcap)
                    _causal_softmax(probs, count, at - start, window)
                    _weighted_sum(rows, probs, values[start:], count, at - start)
                    _put(out, token, count, head, rows, 0, 1.0)
                tops[task] = max(tops[task], top)


@kernel
def _attention_backward(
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
    window: int,
    softcap: float,
) -> None:
    tasks, (_, heads, width) = new_tasks(), query.shape
    group, room, padded = heads // key.shape[1], _room(longest), _up(width, COLUMNS)
    for _thread in prange(threads):
        keys, values = scratch(width, room, np.float32), scratch(width, room, np.float32)
        key_rows, tokens = scratch(room, padded, np.float32), np.empty(room, np.int64)
        key_sums, value_sums = scratch(room, padded, np.float32), scratch(room, padded, np.float32)
        rows, upstream = scratch(_QUERIES, padded, np.float32), scratch(_QUERIES, padded, np.float32)
        probs, grads = scratch(_QUERIES, room, np.float32), scratch(_QUERIES, room, np.float32)
        slopes = scratch(_QUERIES if softcap else 0, room, np.float32)
        for task in claimed(tasks, (len(runs) - 1) * heads, 1):
            run, head = divmod(task, heads)
            for sequence in range(runs[run], runs[run + 1]):
                first, shared, length = layout[sequence, 0], layout[sequence, 1], layout[sequence, 2]
                _take_transposed(keys, shared, key, first, length - shared, head // group)
                _take_transposed(values, shared, value, first, length - shared, head // group)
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
                    start = max(0, at + 1 - window) // COLUMNS * COLUMNS
                    _scores(probs, rows, keys[:, start:], count, at - start, width)
                    _cap(probs, slopes, count, at - start, softcap)
                    _causal_softmax(probs, count, at - start, window)
                    _scores(grads, upstream, values[:, start:], count, at - start, width)
                    _softmax_gradient(grads, probs, slopes, count, at - start, softcap)
                    _add_transposed(value_sums[start:], probs, upstream, count, at - start)
                    _add_transposed(key_sums[start:], grads, rows, count, at - start)
                    _weighted_sum(rows, grads, key_rows[start:], count, at - start)
                    _put(grad_query, token, count, head, rows, 0, scale)
                # What the next sequence does not share has its whole gradient now.
                for at in range(layout[sequence + 1, 1] if sequence + 1 < len(layout) else 0, length):
                    _put(grad_key, tokens[at], 1, head, key_sums, at, 1.0)
                    _put(grad_value, tokens[at], 1, head, value_sums, at, 1.0)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    """As ops.py's `_rotate`, in one pass. Gives fp32."""
    cos, sin = cos.float().contiguous(), sin.float().contiguous()
    _rotate(out := empty(heads.shape), heads if heads.stride(-1) == 1 else heads.contiguous(), cos, sin, sign)
    return out


@kernel
def _rotate(threads: int, out: Array, heads: Array, cos: Array, sin: Array, sign: float) -> None:
    tasks, count, half = new_tasks(), len(heads), heads.shape[2] // 2
    for _ in prange(threads):
        for first in claimed(tasks, count, 16):
            for token in range(first, min(first + 16, count)):
                for head in range(heads.shape[1]):
                    for d in range(0, half, HEAD_STEP):
                        c, s = load(cos, (token, d), HEAD_STEP), load(sin, (token, d), HEAD_STEP) * sign
                        x, y = (
                            load(heads, (token, head, d), HEAD_STEP),
                            load(heads, (token, head, half + d), HEAD_STEP),
                        )
                        store(out, (token, head, d), x * c - y * s)
                        store(out, (token, head, half + d), y * c + x * s)


PLAIN, ALONE, GATED, ALONE_GRAD, UP_GRAD, GATE_GRAD = range(6)
"""The modes. Of a gradient or an input x, a gate u, what it gates, v, and a curve f:

x, f(u), f(u) * v, x * f'(u), x * f(u), x * f'(u) * v
"""
_SILU = 8
CURVE_MODES = {"gelu": 0, "silu": _SILU}
"""Added to a mode."""
_LINEAR, _CUBIC = 1.5957691216, 1.5957691216 * 0.044715
"""(1 + tanh(z / 2)) / 2 is sigmoid(z), so GPT-2's GELU is u * sigmoid(_LINEAR * u + _CUBIC * u**3)."""
_TASK = 2**14


@helper
def activated(mode: int, x: Array, u: Array, v: Array, at: Any) -> Any:
    """32 values, from `at` on. The int8 kernel takes this too, as a part of its rounding."""
    if mode == PLAIN:
        return load(x, at, 32)
    gate = load(u, at, 32)
    is_gelu, form = mode < _SILU, mode & (_SILU - 1)
    minus = gate * (gate * gate * -_CUBIC - _LINEAR) if is_gelu else gate * -1
    sigmoid = full(1, 32) / (exp(smaller(minus, 40)) + 1)
    if form == ALONE:
        return gate * sigmoid
    if form == GATED:
        return gate * sigmoid * load(v, at, 32)
    if form == UP_GRAD:
        return gate * sigmoid * load(x, at, 32)
    derivative = gate * (sigmoid - sigmoid * sigmoid)
    slope = sigmoid + (derivative * (gate * gate * (3 * _CUBIC) + _LINEAR) if is_gelu else derivative)
    return (slope if form == ALONE_GRAD else slope * load(v, at, 32)) * load(x, at, 32)


def activation(gate: Tensor, gated: Tensor | None = None, curve: str = "gelu") -> Tensor:
    """curve(gate), or curve(gate) * gated. It keeps only its inputs for the backward pass."""
    return _Activation.apply(gate, gated, CURVE_MODES[curve])


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, gated: Tensor | None, curve: int) -> Tensor:
        ctx.save_for_backward(gate, gated)
        ctx.curve, (form, v) = curve, (ALONE, gate) if gated is None else (GATED, gated)
        return activate(curve + form, gate, gate, v)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, gated = ctx.saved_tensors
        if gated is None:
            return activate(ctx.curve + ALONE_GRAD, grad, gate, gate), None, None
        return *(activate(ctx.curve + mode, grad, gate, gated) for mode in (GATE_GRAD, UP_GRAD)), None


def activate(mode: int, *tensors: Tensor) -> Tensor:
    count = tensors[0].numel()
    flat = [x.reshape(-1) for x in tensors]
    if spare := -count % 32:
        flat = [F.pad(x, (0, spare)) for x in flat]
    out = empty([count + spare], tensors[0].dtype)
    _activate(out, mode, *(x.contiguous() for x in flat))
    return out[:count].view(tensors[0].shape)


@kernel
def _activate(threads: int, out: Array, mode: int, x: Array, u: Array, v: Array) -> None:
    tasks = new_tasks()
    for _ in prange(threads):
        for first in claimed(tasks, len(out), _TASK):
            for at in range(first, min(first + _TASK, len(out)), 32):
                store(out, at, activated(mode, x, u, v, at))


NORM_STEP = 32
"""The width is a multiple of this."""
_NORM_ROWS = 16


def norm(
    x: Tensor, gain: Tensor, shift: Tensor | None, epsilon: float, kept: torch.dtype = torch.float32
) -> Tensor:
    """LayerNorm if there is a `shift`, else RMSNorm. The backward pass gets the normed input as `kept`."""
    if shift is not None and not torch.is_grad_enabled():  # Nothing is kept, and torch's starts sooner.
        return F.layer_norm(x.float(), gain.shape, gain, shift, epsilon)
    rows = x.reshape(-1, x.shape[-1]).float().contiguous()
    return _Norm.apply(rows, gain, shift, epsilon, kept).view(x.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor | None, epsilon: float, kept: torch.dtype
    ) -> Tensor:
        out, normed, factors = empty(x.shape), empty(x.shape, kept), torch.empty(len(x))
        ctx.is_centred = shift is not None
        _norm_forward(
            out, normed, factors, x, gain, gain if shift is None else shift, ctx.is_centred, float(epsilon)
        )
        ctx.save_for_backward(normed, factors, gain)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out = empty(grad.shape)
        _norm_backward(out, grad.contiguous(), *ctx.saved_tensors, ctx.is_centred)
        return out, None, None, None, None


@helper
def _mean(x: Array, m: int) -> float:
    sums = full(0, NORM_STEP)
    for k in range(0, x.shape[1], NORM_STEP):
        sums = sums + load(x, (m, k), NORM_STEP)
    return total(sums) / x.shape[1]


@kernel
def _norm_forward(
    threads: int,
    out: Array,
    normed: Array,
    factors: Array,
    x: Array,
    gain: Array,
    shift: Array,
    is_centred: bool,
    epsilon: float,
) -> None:
    tasks, (count, width) = new_tasks(), x.shape
    for _ in prange(threads):
        for first in claimed(tasks, count, _NORM_ROWS):
            for m in range(first, min(first + _NORM_ROWS, count)):
                mean, squares = _mean(x, m) if is_centred else 0.0, full(0, NORM_STEP)
                for k in range(0, width, NORM_STEP):
                    y = load(x, (m, k), NORM_STEP) - mean
                    squares = squares + y * y
                factor = factors[m] = np.float32(1 / math.sqrt(total(squares) / width + epsilon))
                for k in range(0, width, NORM_STEP):
                    y = (load(x, (m, k), NORM_STEP) - mean) * factor
                    store(normed, (m, k), y)
                    y = y * load(gain, k, NORM_STEP)
                    store(out, (m, k), y + load(shift, k, NORM_STEP) if is_centred else y)


@kernel
def _norm_backward(
    threads: int, out: Array, grad: Array, normed: Array, factors: Array, gain: Array, is_centred: bool
) -> None:
    """What would only shift or stretch the row is taken out of its gradient."""
    tasks, (count, width) = new_tasks(), grad.shape
    for _ in prange(threads):
        for first in claimed(tasks, count, _NORM_ROWS):
            for m in range(first, min(first + _NORM_ROWS, count)):
                sums = products = full(0, NORM_STEP)
                for k in range(0, width, NORM_STEP):
                    y = load(grad, (m, k), NORM_STEP) * load(gain, k, NORM_STEP)
                    sums, products = sums + y, products + y * load(normed, (m, k), NORM_STEP)
                mean, along = total(sums) / width if is_centred else 0.0, total(products) / width
                for k in range(0, width, NORM_STEP):
                    y = load(grad, (m, k), NORM_STEP) * load(gain, k, NORM_STEP) - mean
                    store(out, (m, k), (y - load(normed, (m, k), NORM_STEP) * along) * factors[m])


_LOGITS = 32


def to_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Takes the softmax in place, and returns the losses."""
    losses = torch.empty(len(logits))
    _softmax(losses, logits, targets.contiguous())
    return losses


def sample_columns(probs: Tensor, thresholds: Tensor, offsets: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The columns in which a row is above the thresholds from its offset on, and how many each row has."""
    columns, counts = (
        torch.empty((len(probs), most), dtype=torch.long),
        torch.empty(len(probs), dtype=torch.long),
    )
    _sample(columns, counts, probs, thresholds, offsets.contiguous())
    return columns[torch.arange(most) < counts[:, None]], counts


@helper
def _softmax_row(row: Array, target: int) -> float:
    whole = len(row) // _LOGITS * _LOGITS
    top = full(-np.inf, _LOGITS)
    for k in range(0, whole, _LOGITS):
        top = larger(top, load(row, k, _LOGITS))
    peak = largest(top)
    for k in range(whole, len(row)):
        peak = max(peak, row[k])
    behind, sums = peak - row[target], full(0, _LOGITS)
    for k in range(0, whole, _LOGITS):
        powers = exp(load(row, k, _LOGITS) - peak)
        store(row, k, powers)
        sums = sums + powers
    mass = total(sums)
    for k in range(whole, len(row)):
        row[k] = math.exp(row[k] - peak)
        mass += row[k]
    share = np.float32(1 / mass)
    for k in range(0, whole, _LOGITS):
        store(row, k, load(row, k, _LOGITS) * share)
    for k in range(whole, len(row)):
        row[k] *= share
    return behind + math.log(mass)


@kernel
def _softmax(threads: int, losses: Array, logits: Array, targets: Array) -> None:
    tasks = new_tasks()
    for _ in prange(threads):
        for m in claimed(tasks, len(logits), 1):
            losses[m] = _softmax_row(logits[m], targets[m])


@kernel
def _sample(
    threads: int, columns: Array, counts: Array, probs: Array, thresholds: Array, offsets: Array
) -> None:
    tasks, width = new_tasks(), probs.shape[1]
    for _ in prange(threads):
        for m in claimed(tasks, len(probs), 1):
            count, offset = 0, offsets[m]
            for k in range(0, width, 16):
                if k + 16 > width or any_above(load(probs, (m, k), 16), load(thresholds, offset + k, 16)):
                    for column in range(k, min(k + 16, width)):
                        if probs[m, column] > thresholds[offset + column] and count < columns.shape[1]:
                            columns[m, count] = column
                            count += 1
            counts[m] = count
