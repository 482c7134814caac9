"""The innermost loops of the int8 matmul, in LLVM: all that differs between AVX2, VNNI, AMX and NEON."""

import functools
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lorakit.fast.compiler import CPU, NEON
from lorakit.fast.vectors import COLUMNS, I8, I16, I32, LANES, ROWS, Emitter, constant, emitting

STRIDES = 8
"""A row of bytes is cut into so many parts, and one round takes four bytes from each. See int8.py."""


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

        def begin(round_: Any) -> None:
            for r, c in places:
                e.store(e.bitcast(word(e.address(starts, starts_, e.plus(m, r), round_)), kind), sums[r, c])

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
                e.store(_dot(e, e.load(sums[r, c]), inputs, right[c]), sums[r, c])

        if not CPU.sums_in_16_bits:
            begin(number(0))
            with cgutils.for_range(e.builder, depth) as loop:
                step(loop.index)
            for place, target in targets.items():
                e.write(target, e.load(sums[place]))
            return

        for target in targets.values():
            e.write(target, ir.Constant(ir.VectorType(I32, LANES), None))
        with cgutils.for_range(e.builder, rounds) as round_:
            begin(round_.index)
            # Read in eight parts each, the next tile's rows are more than the CPU would foresee.
            ahead = e.mul(e.add(e.mul(depth, number(4)), e.mul(round_.index, number(32))), number(ROWS))
            for line in range(0, 32 * ROWS, 64):
                e.prefetch(e.gep(lines[0], [e.plus(ahead, line)]))
            with cgutils.for_range_slice(e.builder, round_.index, depth, rounds) as (k, _):
                step(k)
            for place, target in targets.items():
                e.write(target, e.add(e.read(target, I32, LANES), _widen(e, e.load(sums[place]))))

    return types.none(out, values, starts, panel, corner, rows), emitting(emit)


@intrinsic
def set_starts(_: Any, starts: Any, row: Any, k: Any, part: Any) -> Any:
    """What the 16-bit sums of eight rounds begin with, to undo the weights' offset. It reads past the row."""

    def emit(e: Emitter, starts_: Any, row_: Any, k_: Any, part_: Any) -> None:
        places = (e.address(row, row_, e.add(k_, e.mul(part_, k_.type(i)))) for i in range(STRIDES))
        sums = functools.reduce(
            e.add, (e.sext(e.read(place, I8, 32), ir.VectorType(I16, 32)) for place in places)
        )
        pairs = e.add(e.shuffle(sums, range(0, 32, 2)), e.shuffle(sums, range(1, 32, 2)))
        e.write(e.address(starts, starts_, e.udiv(k_, k_.type(4))), e.mul(pairs, constant(pairs, -CPU.zero)))

    return types.none(starts, row, types.intp, types.intp), emitting(emit)


def _dot(e: Emitter, sums: Any, inputs: Any, weights: Any) -> Any:
    """Adds each four products of bytes to a sum of 32 bits, or each two to one of 16."""
    bits = 32 * CPU.lanes
    if CPU.sums_in_16_bits:
        name = "x86.avx2.pmadd.ub.sw" if bits == 256 else "x86.avx512.pmaddubs.w.512"
        return e.add(sums, e.call(name, sums.type, weights, inputs))
    if CPU == NEON:
        return e.call("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, inputs)
    return e.call(f"x86.avx512.vpdpbusd.{bits}", sums.type, sums, weights, inputs)


def _widen(e: Emitter, sums: Any) -> Any:
    """Adds each two sums of 16 bits, into one of 32."""
    name = "x86.avx2.pmadd.wd" if CPU.lanes == 8 else "x86.avx512.pmaddw.d.512"
    ones = ir.Constant(ir.VectorType(I16, 2 * CPU.lanes), [1] * 2 * CPU.lanes)
    return e.call(name, ir.VectorType(I32, CPU.lanes), sums, ones)


AMX_ROWS = 32
"""AMX has eight registers, each of which holds a matrix of 16 rows of 64 bytes."""
_INPUTS, _WEIGHTS = 4, 6
"""The first of two registers each. Those below them hold the sums, two by two."""
_SHAPES = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]
"""The palette, the bytes in each register's rows, and the number of its rows."""


def _amx(e: Emitter, name: str, *operands: Any) -> None:
    """An int is a register's number."""
    values = [I8(op) if isinstance(op, int) else op for op in operands]
    values = [e.bitcast(op, I8.as_pointer()) if op.type.is_pointer else op for op in values]
    e.call(f"x86.{name}", ir.VoidType(), *values)


@intrinsic
def amx_begin(_: Any) -> Any:
    def emit(e: Emitter) -> None:
        shapes = ir.Constant(ir.ArrayType(I8, len(_SHAPES)), _SHAPES)
        _amx(e, "ldtilecfg", cgutils.global_constant(e.builder, "amx_shapes", shapes))

    return types.none(), emitting(emit)


@intrinsic
def amx_end(_: Any) -> Any:
    return types.none(), emitting(lambda e: _amx(e, "tilerelease"))


@intrinsic
def amx_tile(_: Any, out: Any, values: Any, starts: Any, panel: Any, first: Any) -> Any:
    """As `byte_tile`, for 32 rows from `first` on and a panel of one strip."""

    def emit(e: Emitter, out_: Any, values_: Any, starts_: Any, panel_: Any, m: Any) -> None:
        number = m.type
        width = e.extract_value(e.context.make_array(values)(e.context, e.builder, values_).shape, 1)
        quarters = list(enumerate(product(range(2), repeat=2)))
        for column in (0, 32):
            for register, _ in quarters:
                _amx(e, "tilezero", register)
            with cgutils.for_range_slice(e.builder, number(0), width, number(64)) as (k, _):
                for i in range(2):
                    inputs = e.address(values, values_, e.plus(m, 16 * i), k)
                    at = number(0), e.udiv(k, number(4)), number(4 * (column + 16 * i))
                    _amx(e, "tileloadd64", _INPUTS + i, inputs, width)
                    _amx(e, "tileloadd64", _WEIGHTS + i, e.address(panel, panel_, *at), number(256))
                for register, (i, j) in quarters:
                    _amx(e, "tdpbsud", register, _INPUTS + i, _WEIGHTS + j)
            for register, (i, j) in quarters:
                target = e.address(out, out_, number(16 * i), number(column + 16 * j))
                _amx(e, "tilestored64", register, target, number(256))
        with cgutils.for_range(e.builder, number(AMX_ROWS)) as row:
            target = e.address(out, out_, row.index, number(0))
            start = e.load(e.address(starts, starts_, e.add(m, row.index), number(0)))
            e.write(target, e.add(e.read(target, I32, 64), e.splat(start, 64)))

    return types.none(out, values, starts, panel, types.intp), emitting(emit)


@intrinsic
def pair_sums(_: Any, vector: Any) -> Any:
    """Lanes 0 and 1 both get their sum, and so do 2 and 3, and so on."""
    swapped = [lane ^ 1 for lane in range(vector.lanes)]
    return vector(vector), emitting(lambda e, v: e.fadd(v, e.shuffle(v, swapped)))


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """Multiplies each 32 lanes by the Hadamard matrix of ones and minus ones."""

    def emit(e: Emitter, x: Any) -> Any:
        lanes = range(vector.lanes)
        for bit in (1, 2, 4, 8, 16):
            signs = ir.Constant(x.type, [-1.0 if lane & bit else 1.0 for lane in lanes])
            x = e.math("fma", x, signs, e.shuffle(x, [lane ^ bit for lane in lanes]))
        return x

    return vector(vector), emitting(emit)


@intrinsic
def transpose_bytes(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Sixteen bytes, as a matrix of 4 by 4."""

    def emit(e: Emitter, target_: Any, to_: Any, source_: Any, at_: Any) -> None:
        block = e.read(e.address(source, source_, *e.indices(at, at_)), I8, 16)
        transposed = e.shuffle(block, [lane % 4 * 4 + lane // 4 for lane in range(16)])
        e.write(e.address(target, target_, *e.indices(to, to_)), transposed)

    return types.none(target, to, source, at), emitting(emit)
