"""The innermost loops of all products. Each works out one tile of the result, in registers."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lorakit.fast.kernels.compiled.instructions import CPU, add_products, widen
from lorakit.fast.kernels.compiled.vectors import F32, I8, I16, I32, Emitter, constant, emitting

ROWS, COLUMNS, LANES = 6, CPU.columns, CPU.lanes
STRIDES = 8
"""A row of bytes is cut into so many parts, and one round takes four bytes from each. See int8.py."""


@intrinsic(prefer_literal=True)
def float_tile(
    _: Any, out: Any, a: Any, b: Any, corner: Any, span: Any, rows: Any, columns: Any, adds: Any
) -> Any:
    """The tile of a[:, span] @ b[span] at `corner`, stored in `out` or added to it. `a` may be transposed."""

    def emit(e: Emitter, out_: Any, a_: Any, b_: Any, corner_: Any, span_: Any, *_: Any) -> None:
        (i, j), (start, stop) = e.indices(corner, corner_), e.indices(span, span_)
        places = [
            (row, column)
            for row in range(rows.literal_value)
            for column in range(0, columns.literal_value, LANES)
        ]
        targets = {(r, c): e.address(out, out_, e.plus(i, r), e.plus(j, c)) for r, c in places}
        zero = ir.Constant(ir.VectorType(F32, LANES), None)
        sums = {
            place: cgutils.alloca_once_value(
                e.builder, e.read(target, F32, LANES) if adds.literal_value else zero
            )
            for place, target in targets.items()
        }
        left = e.context.make_array(a)(e.context, e.builder, a_)
        with cgutils.for_range(e.builder, stop, start) as loop:
            right = {
                c: e.read_floats(e.address(b, b_, loop.index, e.plus(j, c)), b.dtype, LANES)
                for r, c in places
                if not r
            }
            for r, c in places:
                if not c:
                    address = cgutils.get_item_pointer(
                        e.context, e.builder, a, left, [e.plus(i, r), loop.index]
                    )
                    factor = e.splat(e.load(address), LANES)
                e.store(e.math("fma", factor, right[c], e.load(sums[r, c])), sums[r, c])
        for place, target in targets.items():
            e.write(target, e.load(sums[place]))

    return types.none(out, a, b, corner, span, rows, columns, adds), emitting(emit)


@intrinsic(prefer_literal=True)
def byte_tile(_: Any, out: Any, values: Any, starts: Any, panel: Any, corner: Any, rows: Any) -> Any:
    """out[:rows, strip] = values[m : m + rows] @ panel[strip], where `corner` is (m, strip)."""

    def emit(e: Emitter, out_: Any, values_: Any, starts_: Any, panel_: Any, corner_: Any, _: Any) -> None:
        m, strip = e.indices(corner, corner_)
        number = m.type
        depth = e.extract_value(e.context.make_array(panel)(e.context, e.builder, panel_).shape, 1)
        rounds = e.udiv(depth, number(STRIDES))
        places = [(r, c) for r in range(rows.literal_value) for c in range(0, COLUMNS, LANES)]
        targets = {
            (r, c): e.address(out, out_, number(r), e.plus(e.mul(strip, number(COLUMNS)), c))
            for r, c in places
        }
        kind = ir.VectorType(I16, 2 * LANES) if CPU.sums_in_16_bits else ir.VectorType(I32, LANES)
        sums = {place: cgutils.alloca_once(e.builder, kind) for place in places}
        weights = e.address(panel, panel_, strip, number(0), number(0))
        lines = [e.address(values, values_, e.plus(m, r), number(0)) for r in range(rows.literal_value)]

        def word(address: Any) -> Any:
            return e.splat(e.load(e.bitcast(address, I32.as_pointer()), align=1), LANES)

        def begin(turn: Any) -> None:
            for r, c in places:
                e.store(e.bitcast(word(e.address(starts, starts_, e.plus(m, r), turn)), kind), sums[r, c])

        def step(k: Any) -> None:
            at = e.mul(k, number(4 * COLUMNS))
            if rows.literal_value == 1:  # It waits for memory, and the CPU does not read past a page unasked.
                for line in range(0, 4 * COLUMNS, 64):
                    e.prefetch(e.gep(weights, [e.plus(at, 4096 + line)]))
            right = {
                c: e.read(e.gep(weights, [e.plus(at, 4 * c)]), I8, 4 * LANES) for r, c in places if not r
            }
            for r, c in places:
                if not c:
                    inputs = e.bitcast(word(e.gep(lines[r], [e.mul(k, number(4))])), right[c].type)
                e.store(add_products(e, e.load(sums[r, c]), inputs, right[c]), sums[r, c])

        if not CPU.sums_in_16_bits:
            begin(number(0))
            with cgutils.for_range(e.builder, depth) as loop:
                step(loop.index)
            for place, target in targets.items():
                e.write(target, e.load(sums[place]))
            return

        for target in targets.values():
            e.write(target, ir.Constant(ir.VectorType(I32, LANES), None))
        with cgutils.for_range(e.builder, rounds) as turn:
            begin(turn.index)
            # Read in eight parts each, the next tile's rows are more than the CPU would foresee.
            ahead = e.mul(e.add(e.mul(depth, number(4)), e.mul(turn.index, number(32))), number(ROWS))
            for line in range(0, 32 * ROWS, 64):
                e.prefetch(e.gep(lines[0], [e.plus(ahead, line)]))
            with cgutils.for_range_slice(e.builder, turn.index, depth, rounds) as (k, _):
                step(k)
            for place, target in targets.items():
                e.write(target, e.add(e.read(target, I32, LANES), widen(e, e.load(sums[place]))))

    return types.none(out, values, starts, panel, corner, rows), emitting(emit)


@intrinsic
def set_starts(_: Any, starts: Any, row: Any, k: Any, part: Any) -> Any:
    """What the 16-bit sums of eight rounds begin with, to undo the weights' offset. It reads past the row."""

    def emit(e: Emitter, starts_: Any, row_: Any, k_: Any, part_: Any) -> None:
        places = (e.address(row, row_, e.add(k_, e.mul(part_, k_.type(i)))) for i in range(STRIDES))
        sums = functools.reduce(
            e.add, (e.sext(e.read(each, I8, 32), ir.VectorType(I16, 32)) for each in places)
        )
        pairs = e.add(e.shuffle(sums, range(0, 32, 2)), e.shuffle(sums, range(1, 32, 2)))
        e.write(e.address(starts, starts_, e.udiv(k_, k_.type(4))), e.mul(pairs, constant(pairs, -CPU.zero)))

    return types.none(starts, row, types.intp, types.intp), emitting(emit)
