"""A tile of a byte product on AMX, whose eight registers each hold a matrix of 16 rows of 64 bytes."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lorakit.fast.kernels.compiled.vectors import I8, I32, Emitter, emitting

ROWS = 32
_INPUTS, _WEIGHTS = 4, 6
"""The first of two registers each. Those below them hold the sums, two by two."""
_SHAPES = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]
"""The palette, the bytes in each register's rows, and the number of its rows."""


def _run(e: Emitter, name: str, *operands: Any) -> None:
    """An int is a register's number."""
    values = [I8(each) if isinstance(each, int) else each for each in operands]
    values = [e.bitcast(each, I8.as_pointer()) if each.type.is_pointer else each for each in values]
    e.call(f"x86.{name}", ir.VoidType(), *values)


@intrinsic
def take_registers(_: Any) -> Any:
    def emit(e: Emitter) -> None:
        shapes = ir.Constant(ir.ArrayType(I8, len(_SHAPES)), _SHAPES)
        _run(e, "ldtilecfg", cgutils.global_constant(e.builder, "amx_shapes", shapes))

    return types.none(), emitting(emit)


@intrinsic
def release_registers(_: Any) -> Any:
    return types.none(), emitting(lambda e: _run(e, "tilerelease"))


@intrinsic
def matrix_tile(_: Any, out: Any, values: Any, starts: Any, panel: Any, first: Any) -> Any:
    """As `byte_tile`, for 32 rows from `first` on and a panel of one strip."""

    def emit(e: Emitter, out_: Any, values_: Any, starts_: Any, panel_: Any, m: Any) -> None:
        number = m.type
        width = e.extract_value(e.context.make_array(values)(e.context, e.builder, values_).shape, 1)
        quarters = list(enumerate(product(range(2), repeat=2)))
        for column in (0, 32):
            for register, _ in quarters:
                _run(e, "tilezero", register)
            with cgutils.for_range_slice(e.builder, number(0), width, number(64)) as (k, _):
                for i in range(2):
                    inputs = e.address(values, values_, e.plus(m, 16 * i), k)
                    at = number(0), e.udiv(k, number(4)), number(4 * (column + 16 * i))
                    _run(e, "tileloadd64", _INPUTS + i, inputs, width)
                    _run(e, "tileloadd64", _WEIGHTS + i, e.address(panel, panel_, *at), number(256))
                for register, (i, j) in quarters:
                    _run(e, "tdpbsud", register, _INPUTS + i, _WEIGHTS + j)
            for register, (i, j) in quarters:
                target = e.address(out, out_, number(16 * i), number(column + 16 * j))
                _run(e, "tilestored64", register, target, number(256))
        with cgutils.for_range(e.builder, number(ROWS)) as row:
            target = e.address(out, out_, row.index, number(0))
            start = e.load(e.address(starts, starts_, e.add(m, row.index), number(0)))
            e.write(target, e.add(e.read(target, I32, 64), e.splat(start, 64)))

    return types.none(out, values, starts, panel, types.intp), emitting(emit)
