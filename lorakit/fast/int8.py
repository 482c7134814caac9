"""Matmuls with a frozen matrix on the CPU's integer instructions, in both directions from one copy.

With H a Hadamard rotation of each 32 channels, which spreads outliers, the matrix is kept as

    H W H = output_scales[:, None] * Q * input_scales

where Q is bytes. The scales of the side that is summed over go into the other factor before that is rounded,
so Q and its transpose serve alike. Each token is rounded on a scale of its own, and affects no other.

Without VNNI, x86 adds products in 16 bits, and widening every sum would take a third of the time. So 16
products are added before one widening. Their sum is at most the product of the two factors' lengths, and a
token's scale keeps that below 2**15. The 16 come from all along the row, so that no outlier fills them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from lorakit.fast.compiler import (
    AMX,
    CPU,
    Array,
    claimed,
    empty,
    empty_array,
    helper,
    kept,
    kernel,
    new_tasks,
    scratch,
)
from lorakit.fast.int8_tiles import (
    AMX_ROWS,
    STRIDES,
    amx_begin,
    amx_end,
    amx_tile,
    byte_tile,
    hadamard,
    pair_sums,
    set_starts,
    transpose_bytes,
)
from lorakit.fast.kernels import PLAIN, activated
from lorakit.fast.vectors import (
    COLUMNS,
    LANES,
    ROWS,
    absolute,
    float_tile,
    full,
    larger,
    largest,
    load,
    prefetch,
    store,
    total,
)

GROUP, PANEL = 32, 64
"""Channels that are rotated together, and outputs in one task. Widths are padded to whole panels."""
_ZERO, _IN_16_BITS, _HAS_AMX = CPU.zero, CPU.sums_in_16_bits, CPU == AMX
_MOST_ROWS = AMX_ROWS if _HAS_AMX else ROWS
_LARGEST_WEIGHT = _ZERO if _IN_16_BITS else 127
_LARGEST_PAIR = (2**15 - 1) // (2 * _LARGEST_WEIGHT) - 1
"""Of two neighbouring inputs, before rounding: the instruction would cut their products' sum off."""
_HALF_TILE = COLUMNS // 2
_SIGNS = torch.tensor(
    [[(-1.0) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)], device="cpu"
)
_NO_FLOATS, _NO_HALVES = np.empty((0, 0), np.float32), np.empty((0, 0), np.uint16)


class Rounded(NamedTuple):
    """A matmul's input as bytes, with LoRA's down projection of it."""

    values: Array
    steps: Array
    low_rank: Array


class Side(NamedTuple):
    """The inputs or the outputs."""

    width: int
    scales: Array
    bias: Array
    longest: float
    """The greatest length of 16 weights whose products are added in 16 bits, in a sum over this side."""


class Int8Matrix:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        prepare: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> None:
        """`weight` is (outputs, inputs). It goes through `prepare` in parts, so no float copy is made."""
        (outputs, inputs), weight = weight.shape, weight.detach()
        sources = weight, prepare(weight[:PANEL].float())
        packed = kept("matrix", sources, lambda: _pack(weight, prepare))
        self._strips, input_scales, output_scales, longest = map(Tensor.numpy, packed)
        biases = torch.zeros(len(output_scales))
        biases[:outputs] = 0 if bias is None else bias.detach()
        self.inputs = Side(inputs, input_scales, np.zeros_like(input_scales), float(longest[0]))
        self.outputs = Side(outputs, output_scales, biases.numpy(), float(longest[1]))

    def matmul(
        self,
        x: Tensor,
        down: Array = _NO_FLOATS,
        up: Array = _NO_FLOATS,
        *,
        backward: bool = False,
        mode: int = PLAIN,
        gates: tuple[Tensor, ...] = (),
        dtype: torch.dtype = torch.float32,
        only_rounds: bool = False,
    ) -> tuple[Tensor, Rounded]:
        """x @ weight.T + bias + x @ down.T @ up, or backward with x @ weight. All widths are padded.

        With a `mode`, the input is that function of x and the `gates`, and is never stored as floats.
        """
        source, target = (self.outputs, self.inputs) if backward else (self.inputs, self.outputs)
        count, width = x.shape[0], len(source.scales)
        rows = count + _MOST_ROWS  # A tile may reach past the end.
        values, steps = empty_array((rows, width), np.int8), np.empty(rows, np.float32)
        starts = np.empty((rows, width // 32 + 8 if _IN_16_BITS else 1), np.int32)
        low_rank = np.empty((rows, len(down)), np.float32)
        u, v = (gates[0], gates[-1]) if gates else (_NO_HALVES, _NO_HALVES)
        _round(values, steps, starts, low_rank, count, mode, x, u, v, source.scales, source.longest, down)
        out = empty((0 if only_rounds else count, len(target.scales)), dtype)
        floats, halves = (out, _NO_HALVES) if dtype == torch.float32 else (_NO_FLOATS, out)
        if out.shape[0]:
            _matmul(
                floats,
                halves,
                values,
                steps,
                starts,
                low_rank,
                self._strips,
                backward,
                target.scales,
                target.bias,
                up,
            )
        return out, Rounded(values[:count], steps, low_rank)

    def __call__(self, x: Tensor, *, backward: bool = False) -> Tensor:
        """Without LoRA, at any width."""
        product, _ = self.matmul(padded(x.float()), backward=backward)
        return product[:, : (self.inputs if backward else self.outputs).width]

    def dequantize(self) -> Tensor:
        whole = (
            torch.from_numpy(self._strips - np.uint8(_ZERO)).view(torch.int32).transpose(1, 2).flatten(0, 1)
        )
        scaled = whole.contiguous().view(torch.int8) * torch.from_numpy(self.inputs.scales)
        scaled *= torch.from_numpy(self.outputs.scales)[:, None]
        weight = (_rotate(scaled) * GROUP).unflatten(0, (-1, GROUP))
        return (_SIGNS @ weight).flatten(0, 1)[: self.outputs.width, : self.inputs.width]


def _pack(weight: Tensor, prepare: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The bytes, and each side's scales and `longest`."""
    (outputs, inputs), parts = weight.shape, weight.split(4 * PANEL)

    def rotated(part: Tensor) -> Tensor:
        return _rotate(padded(prepare(part.float()), -len(part) % PANEL))

    # A scale near zero would wipe that channel out of the bytes, which LoRA's gradient is taken from.
    input_scales = _floored(torch.stack([rotated(part).norm(dim=0) for part in parts]).norm(dim=0))
    input_scales *= _staggered(inputs)
    whole = torch.empty((outputs + -outputs % PANEL, len(input_scales)), dtype=torch.int8)
    output_scales = _staggered(outputs)
    for part, rows, scales in zip(parts, whole.split(4 * PANEL), output_scales.split(4 * PANEL), strict=True):
        both = (_SIGNS / GROUP @ rotated(part).div_(input_scales).unflatten(0, (-1, GROUP))).flatten(0, 1)
        scales *= _floored(torch.maximum(both.amax(dim=1), -both.amin(dim=1))) / _LARGEST_WEIGHT
        rows[:] = both.div_(scales[:, None]).round_()

    longest = torch.tensor(_longest(whole) if _IN_16_BITS else (0, 0), dtype=torch.float64)
    # (strips of outputs, groups of four inputs, the strip's outputs * 4): the order of reading.
    words = whole.view(torch.uint8).add_(_ZERO).view(torch.int32).unflatten(0, (-1, COLUMNS))
    return [words.transpose(1, 2).contiguous().view(torch.uint8), input_scales, output_scales, longest]


def lora_gradient(low_rank: Array, scale: float, rounded: Rounded, side: Side) -> Array:
    """scale * low_rank.T @ x, from the bytes of x."""
    rank = low_rank.shape[1]
    out = np.zeros((rank + -rank % 8, len(side.scales)), np.float32)
    _lora_gradient(out, low_rank, float(scale), rounded.values, rounded.steps, side.scales)
    return out[:rank, : side.width]


def padded(rows: Tensor, more_rows: int = 0) -> Tensor:
    spare = -rows.shape[1] % PANEL
    return (F.pad(rows, (0, spare, 0, more_rows)) if spare or more_rows else rows).contiguous()


def _rotate(rows: Tensor) -> Tensor:
    """`hadamard` undoes it."""
    return (rows.reshape(-1, GROUP) @ (_SIGNS / GROUP)).view(rows.shape)


def _staggered(width: int) -> Tensor:
    """A factor for each padded channel's scale.

    A group that is half padding or more comes out of the rotation as copies of a few numbers. On equal scales
    the copies would round alike, and their errors would add up where they should cancel.
    """
    factors, rest = torch.ones(width + -width % PANEL), width % GROUP
    if 0 < rest <= GROUP // 2:
        factors[width - rest :][:GROUP] = torch.linspace(1, math.sqrt(GROUP / rest), GROUP)
    return factors


def _floored(scales: Tensor) -> Tensor:
    return scales.clamp(min=float(scales.mean()) / 8 or 1e-12)


@helper
def _length(row: Array, width: int) -> float:
    """Of the longest 16 that are added in 16 bits: two neighbours in each part of the row."""
    top, part = full(0, 8), width // STRIDES
    for k in range(0, part, 8):
        sums = full(0, 8)
        for i in range(STRIDES):
            y = load(row, i * part + k, 8)
            sums = sums + y * y
        top = larger(top, pair_sums(sums))
    return math.sqrt(largest(top))


@kernel
def _longest(threads: int, whole: Array) -> tuple[float, float]:
    outputs, inputs = whole.shape
    tasks, tops = new_tasks(), np.zeros((threads, 2), np.float32)
    for thread in prange(threads):
        squares = np.empty(inputs, np.float32)
        for first in claimed(tasks, outputs // STRIDES, 2):
            squares[:] = 0
            for start in range(first, outputs, outputs // STRIDES):
                for n in range(start, start + 2):
                    tops[thread, 0] = max(tops[thread, 0], _length(whole[n], inputs))
                    for k in range(0, inputs, 32):
                        y = load(whole, (n, k), 32)
                        store(squares, k, load(squares, k, 32) + y * y)
            for k in range(0, inputs, 32):
                tops[thread, 1] = max(tops[thread, 1], largest(load(squares, k, 32)))
    along = across = 0.0
    for thread in range(threads):
        along, across = max(along, tops[thread, 0]), max(across, tops[thread, 1])
    return along, math.sqrt(across)


@helper
def _down_project(low_rank: Array, m: int, pair: Array, down: Array) -> None:
    """low_rank[m : m + 2] = pair @ down.T"""
    last = len(down) - 1
    for r in range(0, len(down), 4):
        r1, r2, r3 = min(r + 1, last), min(r + 2, last), min(r + 3, last)
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = full(0, LANES)
        for k in range(0, pair.shape[1], LANES):
            a, b = load(pair, (0, k), LANES), load(pair, (1, k), LANES)
            t0, t1 = load(down, (r, k), LANES), load(down, (r1, k), LANES)
            t2, t3 = load(down, (r2, k), LANES), load(down, (r3, k), LANES)
            a0, a1, a2, a3 = a0 + a * t0, a1 + a * t1, a2 + a * t2, a3 + a * t3
            b0, b1, b2, b3 = b0 + b * t0, b1 + b * t1, b2 + b * t2, b3 + b * t3
        low_rank[m, r], low_rank[m + 1, r] = total(a0), total(b0)
        low_rank[m, r1], low_rank[m + 1, r1] = total(a1), total(b1)
        low_rank[m, r2], low_rank[m + 1, r2] = total(a2), total(b2)
        low_rank[m, r3], low_rank[m + 1, r3] = total(a3), total(b3)


@helper
def _rotate_row(
    plain: Array,
    rotated: Array,
    m: int,
    mode: int,
    x: Array,
    u: Array,
    v: Array,
    scales: Array,
    longest: float,
) -> float:
    """Returns the step to round by."""
    top = top_pair = poison = full(0, GROUP)
    for k in range(0, len(scales), GROUP):
        y = activated(mode, x, u, v, (m, k))
        store(plain, k, y)
        y = hadamard(y) * load(scales, k, GROUP)
        store(rotated, k, y)
        top, poison = larger(top, absolute(y)), poison + y * 0
        if _IN_16_BITS:
            top_pair = larger(top_pair, absolute(pair_sums(y)))
    step = max(largest(top) * (1 / 127), 1e-30)
    if _IN_16_BITS:
        # Rounding 16 numbers adds at most 2 to their length.
        room = (2**15 - 1) / max(longest, 1.0) - 2.01
        step = max(step, largest(top_pair) * (1 / _LARGEST_PAIR), _length(rotated, len(scales)) / room)
    return step + total(poison)  # Or an infinity or a NaN would vanish among the bytes.


@helper
def _round_row(values: Array, starts: Array, rotated: Array, step: float) -> None:
    inverse, sums, part = np.float32(1) / step, full(0, PANEL), len(values) // STRIDES
    for k in range(0, len(values), PANEL):
        store(values, k, load(rotated, k, PANEL) * inverse)
        if not _IN_16_BITS:
            sums = sums + load(values, k, PANEL)
    if _IN_16_BITS:
        for k in range(0, part, 32):
            set_starts(starts, values, k, part)
    else:
        starts[0] = -_ZERO * int(total(sums))


@kernel
def _round(
    threads: int,
    values: Array,
    steps: Array,
    starts: Array,
    low_rank: Array,
    count: int,
    mode: int,
    x: Array,
    u: Array,
    v: Array,
    scales: Array,
    longest: float,
    down: Array,
) -> None:
    """One pass over each row: the activation, LoRA's down projection, the rotation and the rounding."""
    tasks, width = new_tasks(), values.shape[1]
    for _ in prange(threads):
        pair, rotated = scratch(2, width, np.float32), scratch(1, width, np.float32)[0]
        for first in claimed(tasks, count, 2 * ROWS):
            for m in range(first, min(first + 2 * ROWS, count)):
                steps[m] = _rotate_row(pair[m % 2], rotated, m, mode, x, u, v, scales, longest)
                _round_row(values[m], starts[m], rotated, steps[m])
                if m % 2 or m == count - 1:
                    _down_project(low_rank, m - m % 2, pair, down)


@helper
def _transpose_panel(panel: Array, strips: Array, first: int) -> None:
    """The weights of 64 inputs from `first` on, laid out as if those were the outputs."""
    for strip in range(len(strips)):
        for k in range(0, PANEL, 4):
            for n in range(0, COLUMNS, 4):
                to = (k // COLUMNS, (strip * COLUMNS + n) // 4, k % COLUMNS * 4)
                transpose_bytes(panel, to, strips, (strip, (first + k) // 4, 4 * n))


@kernel
def _matmul(
    threads: int,
    floats: Array,
    halves: Array,
    values: Array,
    steps: Array,
    starts: Array,
    low_rank: Array,
    strips: Array,
    backward: bool,
    scales: Array,
    bias: Array,
    up: Array,
) -> None:
    """Into `floats` or `halves`. The scales, the bias and LoRA follow while a tile is at hand."""
    tasks, count = new_tasks(), max(len(floats), len(halves))
    for _ in prange(threads):
        depth = values.shape[1] // 4 if backward else 0
        transposed = scratch(depth, 4 * PANEL, np.uint8).reshape(PANEL // COLUMNS, depth, 4 * COLUMNS)
        sums = scratch(_MOST_ROWS, PANEL, np.int32)
        if _HAS_AMX:
            amx_begin()
        for n in claimed(tasks, len(scales), PANEL):
            if backward:
                _transpose_panel(transposed, strips, n)
            panel = transposed if backward else strips[n // COLUMNS : (n + PANEL) // COLUMNS]
            m = 0
            while m < count:
                rows = min(_MOST_ROWS, count - m) if count - m > 2 else 1
                for i in range(m, m + rows):
                    for k in range(n, n + PANEL, 16):
                        if len(floats):
                            prefetch(floats, (i, k))
                        else:
                            prefetch(halves, (i, k))
                for strip in range(PANEL // COLUMNS):
                    if rows == 1:
                        byte_tile(sums, values, starts, panel, (m, strip), 1)
                    elif rows <= ROWS:
                        byte_tile(sums, values, starts, panel, (m, strip), ROWS)
                    elif _HAS_AMX:
                        amx_tile(sums, values, starts, panel, m)
                for i in range(rows):
                    y = hadamard(load(sums, (i, 0), PANEL) * load(scales, n, PANEL))
                    y = y * steps[m + i] + load(bias, n, PANEL)
                    for r in range(len(up)):
                        y = y + load(up, (r, n), PANEL) * low_rank[m + i, r]
                    if len(floats):
                        store(floats, (m + i, n), y)
                    else:
                        store(halves, (m + i, n), y)
                m += rows
        if _HAS_AMX:
            amx_end()


@kernel
def _lora_gradient(
    threads: int, out: Array, low_rank: Array, scale: float, values: Array, steps: Array, scales: Array
) -> None:
    """The rotation and the scales are undone on the result, which is small."""
    tasks, rank, (count, width) = new_tasks(), len(out), values.shape
    factors = np.zeros((count, rank), np.float32)
    for m in range(count):
        for r in range(low_rank.shape[1]):
            factors[m, r] = low_rank[m, r] * steps[m]
    transposed, share = factors.T, -(-width // (threads * PANEL)) * PANEL
    for _ in prange(threads):
        for first in claimed(tasks, width, share):
            last = min(first + share, width)
            for m in range(0, count, 32):
                for k in range(first, last, _HALF_TILE):
                    for r in range(0, rank, 8):
                        float_tile(
                            out, transposed, values, (r, k), (m, min(m + 32, count)), 8, _HALF_TILE, True
                        )
            for r in range(rank):
                for k in range(first, last, GROUP):
                    rotated = load(out, (r, k), GROUP) / load(scales, k, GROUP)
                    store(out, (r, k), hadamard(rotated) * (scale / GROUP))
